-- Replays one job. It puts a failed job back in line, or adds a new job that was made from an envelope.
-- It also writes a receipt, so that a second call for the same death changes nothing.
local job, receipt, meta, events, failed, wait, prioritized, counter, marker = unpack(KEYS)
-- `action` is "retry" or "add", and more arguments follow for each. It is absent for a job that is gone.
local mode, replay_id, receipt_seconds, id, action, opts, stamp = unpack(ARGV)

local refused = first_refused({
  { "hget", meta, "f" }, { "hmget", job, "f" }, { "hset", job, "f", "v" }, { "hdel", job, "f" },
  { "hset", receipt, "f", "v" }, { "expire", receipt, "1" }, { "zscore", failed, "m" }, { "zrem", failed, "m" },
  { "lpush", wait, "m" }, { "rpush", wait, "m" }, { "zadd", prioritized, "0", "m" }, { "zadd", marker, "0", "m" },
  { "incr", counter }, { "xadd", events, "*", "f", "v" },
})
if refused then
  return { "denied", refused }
end

local earlier_replay_id, earlier_event = unpack(call("HMGET", receipt, "replayId", "event"))
if earlier_replay_id then
  return { earlier_replay_id == replay_id and "done" or "sent_by_another_run", earlier_event }
end
-- BullMQ's versions disagree on where a paused queue's jobs wait. In some, resuming overwrites the `wait` list.
if call("HGET", meta, "paused") then
  return { "paused" }
end
if mode == "check" then
  return { "ready" }
end
if not action then
  return { "gone" }
end

-- Whether a set or sorted set exists. HGET fails on such a key, and needs no permission beyond those above.
local function exists(key)
  return type(redis.pcall("HGET", key, "f")) == "table"
end

local event
if action == "add" then
  local name, data = ARGV[8], ARGV[9]
  call("HSET", job, "name", name, "data", data, "opts", opts, "timestamp", stamp, "delay", 0, "priority", 0)
  call("LPUSH", wait, id)
  event = add_event(events, meta, "added", "jobId", id, "name", name, "replayId", replay_id)
  add_event(events, meta, "waiting", "jobId", id)
else
  local is_lifo, needs_children = ARGV[8] == "1", ARGV[9] == "1"
  local fields = call("HMGET", job, "finishedOn", "priority", "ats", "parentKey", "name")
  local finished_on, priority, attempts_started, parent, name = unpack(fields)
  if finished_on ~= stamp or not call("ZSCORE", failed, id) then
    return { "gone" }
  end
  -- A parent's children are in one of these two keys until they succeed.
  if needs_children and (exists(job .. ":dependencies") or exists(job .. ":unsuccessful")) then
    return { "has_unfinished_children" }
  end
  -- A child goes back among the jobs that its parent waits for.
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
  -- BullMQ 4 writes no "ats". Its workers would not wake for a prioritized job, and its own retry ignores priority too.
  if priority > 0 and attempts_started then
    call("ZADD", prioritized, priority * 2 ^ 32 + call("INCR", counter) % 2 ^ 32, id)
  else
    call(is_lifo and "RPUSH" or "LPUSH", wait, id)
  end
  call("ZREM", failed, id)
  -- "defa" is a failure that a child has ordered for its parent's next run.
  call("HDEL", job, "finishedOn", "processedOn", "failedReason", "defa")
  call("HSET", job, "opts", opts)
  event = add_event(events, meta, "waiting", "jobId", id, "prev", "failed", "name", name or "", "replayId", replay_id)
end
-- The marker wakes an idle worker.
call("ZADD", marker, 0, "0")
call("HSET", receipt, "replayId", replay_id, "event", event, "jobId", id)
call("EXPIRE", receipt, receipt_seconds)
return { "done", event }
