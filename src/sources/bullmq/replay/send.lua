-- Puts a failed job back in line, or adds a new one. A receipt makes a second call do nothing.
local job, receipt, meta, events, failed, wait, prioritized, counter, marker = unpack(KEYS)
local mode, replay_id, receipt_seconds, id, opts, how, stamp, name, data = unpack(ARGV)

local refused = first_refused({
  { "hget", meta, "f" }, { "hmget", job, "f" }, { "hset", job, "f", "v" }, { "hdel", job, "f" },
  { "hset", receipt, "f", "v" }, { "expire", receipt, "1" }, { "zscore", failed, "m" }, { "zrem", failed, "m" },
  { "lpush", wait, "m" }, { "rpush", wait, "m" }, { "zadd", prioritized, "0", "m" }, { "zadd", marker, "0", "m" },
  { "incr", counter }, { "xadd", events, "*", "f", "v" },
})
if refused then
  return { "denied", refused }
end

local earlier = call("HMGET", receipt, "replayId", "event")
if earlier[1] then
  return { earlier[1] == replay_id and "done" or "replayed", earlier[2] }
end
-- Versions disagree on where a paused queue's jobs wait, and resuming overwrites the wrong list.
if call("HGET", meta, "paused") then
  return { "paused" }
end
if mode == "check" then
  return { "ready" }
end
if id == "" then
  return { "gone" }
end

local event
if how == "add" then
  call("HSET", job, "name", name, "data", data, "opts", opts, "timestamp", stamp, "delay", 0, "priority", 0)
  call("LPUSH", wait, id)
  event = announce(events, meta, "added", "jobId", id, "name", name, "replayId", replay_id)
  announce(events, meta, "waiting", "jobId", id)
else
  local fields = call("HMGET", job, "finishedOn", "priority", "ats", "parentKey", "name")
  local finished, priority, started, parent, own_name = unpack(fields)
  if finished ~= stamp or not call("ZSCORE", failed, id) then
    return { "gone" }
  end
  if parent then
    refused = first_refused({
      { "zrem", parent .. ":unsuccessful", job }, { "hdel", parent .. ":failed", job },
      { "sadd", parent .. ":dependencies", job },
    })
    if refused then
      return { "denied", refused }
    end
    if call("ZREM", parent .. ":unsuccessful", job) + call("HDEL", parent .. ":failed", job) > 0 then
      call("SADD", parent .. ":dependencies", job)
    end
  end
  priority = tonumber(priority) or 0
  -- BullMQ 4, which writes no "ats", would not wake for a prioritized job. Its own retry ignores priority too.
  if priority > 0 and started then
    call("ZADD", prioritized, priority * 2 ^ 32 + call("INCR", counter) % 2 ^ 32, id)
  else
    call(how == "lifo" and "RPUSH" or "LPUSH", wait, id)
  end
  call("ZREM", failed, id)
  call("HDEL", job, "finishedOn", "processedOn", "failedReason", "defa")
  call("HSET", job, "opts", opts)
  event = announce(events, meta, "waiting", "jobId", id, "prev", "failed", "name", own_name or "", "replayId", replay_id)
end
call("ZADD", marker, 0, "0")
call("HSET", receipt, "replayId", replay_id, "event", event, "jobId", id)
call("EXPIRE", receipt, receipt_seconds)
return { "done", event }
