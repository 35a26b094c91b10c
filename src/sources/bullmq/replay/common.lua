-- Helpers that are put before send.lua and before remove.lua.
-- In both scripts, ARGV[1] is "run", or "check" to stop before the first change.
local call = redis.call

-- Returns the name of the first of these commands that the user may not run.
-- Redis does not roll back a script that fails halfway, so the scripts ask this before they change anything.
-- Redis before 7 cannot answer. So the scripts also add a job to its new place before they take it from the old one.
local function first_refused(commands)
  if redis.acl_check_cmd then
    for _, command in ipairs(commands) do
      if not redis.acl_check_cmd(unpack(command)) then
        return command[1]
      end
    end
  end
end

-- Adds an event to the queue's stream, trims the stream as BullMQ does, and returns the event's id.
local function add_event(events, meta, ...)
  local length = tonumber(call("HGET", meta, "opts.maxLenEvents")) or 10000
  return call("XADD", events, "MAXLEN", "~", length, "*", "event", ...)
end

