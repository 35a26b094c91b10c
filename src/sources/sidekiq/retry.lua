-- Moves one job from Sidekiq's dead set to its queue. Returns 1, or 0 if the job is no longer dead with that score.
--
-- KEYS: the dead set, the job's queue, and the set of queue names.
-- ARGV: the member, its score, the job to push, and the queue's name.
if tonumber(redis.call("ZSCORE", KEYS[1], ARGV[1]) or "") ~= tonumber(ARGV[2]) then
  return 0
end
-- A script that fails halfway is not undone. This removes nothing, and fails before the push if ZREM is not allowed.
redis.call("ZREM", KEYS[1], "dlqd checks its permission")
redis.call("SADD", KEYS[3], ARGV[4])
redis.call("LPUSH", KEYS[2], ARGV[3])
redis.call("ZREM", KEYS[1], ARGV[1])
return 1
