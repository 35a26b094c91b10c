-- Gives one failed Bull job another attempt, or deletes it, if it is still dead with the planned time of death.
local job, lock, logs, failed, wait, paused, pause_flag = unpack(KEYS)
local action, id, died_at, replay_id, now = unpack(ARGV)
local call = redis.call

local options, last_replay_id = unpack(call("HMGET", job, "opts", "dlqdReplayId"))
if last_replay_id == replay_id then
  return "done"
end
local score = call("ZSCORE", failed, id)
if not score or math.floor(tonumber(score)) ~= tonumber(died_at) then
  return "gone"
end
if call("EXISTS", lock) == 1 then
  return "locked"
end

-- A script that fails halfway is not undone. This removes nothing, and fails first if ZREM is not allowed.
call("ZREM", failed, "dlqd checks its permission")
if action == "delete" then
  call("DEL", job, logs)
  call("ZREM", failed, id)
  return "done"
end
if not options then
  return "empty"
end

local is_json, parsed = pcall(cjson.decode, options)
local is_lifo = is_json and type(parsed) == "table" and parsed.lifo == true
local line = call("EXISTS", pause_flag) == 1 and paused or wait
-- These two change nothing that matters, and fail before the move if they are not allowed.
call("HSET", job, "retriedOn", now)
call("HDEL", job, "dlqdReplayId")
call(is_lifo and "RPUSH" or "LPUSH", line, id)
call("ZREM", failed, id)
call("HDEL", job, "finishedOn", "processedOn", "failedReason")
call("HSET", job, "dlqdReplayId", replay_id)
return "done"
