-- Deletes a failed job or an envelope, if it is still the one that was planned.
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

local found, parent = unpack(call("HMGET", job, stamp_field, "parentKey"))
if found ~= stamp then
  return { "gone" }
end
if parent and call("HGET", parent, "name") then
  return { "child" }
end

local was = call("ZREM", failed, id) == 1 and "failed"
  or stamp_field == "timestamp" and (
    call("LREM", wait, -1, id) == 1 and "wait"
    or call("LREM", paused, -1, id) == 1 and "paused"
    or call("ZREM", prioritized, id) == 1 and "prioritized"
    or call("ZREM", delayed, id) == 1 and "delayed"
  )
if not was then
  return { "gone" }
end
call("DEL", job, job .. ":logs", job .. ":dependencies", job .. ":processed", job .. ":failed", job .. ":unsuccessful")
return { "done", announce(events, meta, "removed", "jobId", id, "prev", was) }
