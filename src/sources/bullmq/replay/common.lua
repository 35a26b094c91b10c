-- Comes before each script. ARGV[1] is "run", or "check" to stop before the first change.
local call = redis.call

-- A script that fails half way is not rolled back, so every command is cleared beforehand.
-- Before Redis 7 that cannot be asked, so each script also adds a job to its new place before it takes it from the old.
local function first_refused(commands)
  if redis.acl_check_cmd then
    for _, command in ipairs(commands) do
      if not redis.acl_check_cmd(unpack(command)) then
        return command[1]
      end
    end
  end
end

local function announce(events, meta, ...)
  local length = tonumber(call("HGET", meta, "opts.maxLenEvents")) or 10000
  return call("XADD", events, "MAXLEN", "~", length, "*", "event", ...)
end

