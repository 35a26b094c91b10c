-- Deletes a failed job or an envelope, if its time of death is still the `stamp` that the plan holds.
local job, meta, events, failed, wait, paused, prioritized, delayed = unpack(KEYS)
local mode, id, stamp_field, stamp = unpack(ARGV)

local refused = first_refused({
  { "hget", meta, "f" }, { "hmget", job, "f" }, { "zrem", failed, "m" }, { "lrem", wait, "1", "m" },
  { "del", job }, { "xadd", events, "*", "f", "v" },
})
if refused then
  return { "denied", refused }
end
if mode == "check" then
  return { "ready" }
end

local current_stamp, parent = unpack(call("HMGET", job, stamp_field, "parentKey"))
if current_stamp ~= stamp then
  return { "gone" }
end
if parent and call("HGET", parent, "name") then
  return { "has_parent" }
end

-- Takes the job out of the list or set that holds it, and returns that state's name.
local function take_out()
  if call("ZREM", failed, id) == 1 then
    return "failed"
  end
  -- A failed job that is anywhere else has been retried. Only an envelope is a dead letter while it waits.
  local is_envelope = stamp_field == "timestamp"
  if not is_envelope then
    return nil
  elseif call("LREM", wait, -1, id) == 1 then
    return "wait"
  elseif call("LREM", paused, -1, id) == 1 then
    return "paused"
  elseif call("ZREM", prioritized, id) == 1 then
    return "prioritized"
  elseif call("ZREM", delayed, id) == 1 then
    return "delayed"
  end
end

local state = take_out()
if not state then
  return { "gone" }
end
call("DEL", job, job .. ":logs", job .. ":dependencies", job .. ":processed", job .. ":failed", job .. ":unsuccessful")
return { "done", add_event(events, meta, "removed", "jobId", id, "prev", state) }
