// The two Lua scripts that keep track of deferred BullMQ jobs in Redis.
//
// A deferred job is an ordinary delayed job, so BullMQ runs it at its deadline even if every producer has gone. An
// index beside the queue lets any producer extend that deadline, or bring it forward. A group is the jobs of one type
// and
// version. The keys start with `<prefix>:<queue>:dlqd:`.
//
//   groups             set    the groups that have deferred jobs
//   due:<group>        zset   when each job would have run without the throttle, which is the order of release
//   deadlines:<group>  zset   each job's score in BullMQ's `delayed` set
//
// Like BullMQ's own, a score is a time in milliseconds times 4096, plus a sequence number. An entry counts only while
// its deadline equals the job's score in `delayed`. So a job that the application removes, promotes or delays again is
// left alone. If the index is lost, the jobs run at their deadlines.

/** The job option that marks a job as deferred until it is indexed. It holds the job's own delay, or false. */
const OWN_DELAY_OPTION = "dlqdOwnDelay";
/** The group of all jobs beyond the limit on groups. */
const OVERFLOW_GROUP = "*";

// KEYS[1] is the queue's `delayed` set, ARGV[1] the start of its keys, and ARGV[2] the time in milliseconds.
const PRELUDE = `
local delayed = KEYS[1]
local queue = ARGV[1]
local now = tonumber(ARGV[2])
local index = queue .. "dlqd:"
local groups = index .. "groups"
local TICKS_PER_MS = 4096
-- An index that no producer looks after disappears after a day.
local INDEX_LIFETIME_MS = 86400000
-- After this long without a new deferred job, deferred jobs take the place of live ones as the probe.
local QUIET_MS = 10000

local function keepAlive(group)
  redis.call("PEXPIRE", groups, INDEX_LIFETIME_MS)
  redis.call("PEXPIRE", index .. "due:" .. group, INDEX_LIFETIME_MS)
  redis.call("PEXPIRE", index .. "deadlines:" .. group, INDEX_LIFETIME_MS)
end
`;

/** Indexes jobs that were just added, and gives them their own options back. ARGV[3] on are pairs of id and group. */
const INDEX_JOBS = `${PRELUDE}
-- Each group costs a few commands in every round, so their number is limited.
local MAX_GROUPS = 100

for position = 3, #ARGV, 2 do
  local id = ARGV[position]
  local group = ARGV[position + 1]
  local deadline = tonumber(redis.call("ZSCORE", delayed, id))
  local storedOptions = deadline and redis.call("HGET", queue .. id, "opts")
  local options = storedOptions and cjson.decode(storedOptions) or {}
  local ownDelay = options.${OWN_DELAY_OPTION}
  -- Without the mark, BullMQ took the new job for a duplicate and answered with the id of an older one.
  if ownDelay ~= nil then
    local due = deadline - (options.delay - (ownDelay or 0)) * TICKS_PER_MS
    options.delay = ownDelay or nil
    options.${OWN_DELAY_OPTION} = nil
    redis.call("HSET", queue .. id, "opts", cjson.encode(options))
    if redis.call("SISMEMBER", groups, group) == 0 and redis.call("SCARD", groups) >= MAX_GROUPS then
      group = "${OVERFLOW_GROUP}"
    end
    redis.call("SADD", groups, group)
    redis.call("ZADD", index .. "due:" .. group, due, id)
    redis.call("ZADD", index .. "deadlines:" .. group, deadline, id)
    redis.call("SET", index .. "no-probe:" .. group, 1, "PX", QUIET_MS)
    keepAlive(group)
  end
end
`;

/**
 * One round of looking after a queue's deferred jobs. ARGV[3] is the longest deferral in milliseconds.
 * ARGV[4] is a JSON object that gives each group an action. A group without one is only counted.
 *
 *   hold     extends the deadlines that are near
 *   probe    also releases one job a second, if no live jobs arrive
 *   release  also releases as many jobs as the workers are taking
 *
 * It answers with the JSON of a `Round`, which deferred-jobs.js describes.
 */
const RUN_ROUND = `${PRELUDE}
local halfDeferral = math.floor(tonumber(ARGV[3]) / 2) * TICKS_PER_MS
local actions = cjson.decode(ARGV[4])
local nowScore = (now + 1) * TICKS_PER_MS - 1
local round = { groups = {}, memoryShare = 0, hasMoreToExtend = false }

-- The deadlines extended in one round. This keeps Redis busy for about a millisecond.
local EXTEND_BATCH = 200
-- All producers together release once in this time.
local RELEASE_INTERVAL_MS = 90
-- The window is how many jobs may be ready for the workers after a release. A small one loses few jobs to a relapse,
-- and keeps live jobs from waiting. It grows while the workers empty it, by about four times each second.
local FIRST_WINDOW = 4
local LARGEST_WINDOW = 1000
local GROWTH = 1.15
local SHRINKAGE = 0.9
-- After a break this long, the window starts small again.
local WINDOW_LIFETIME_MS = 2000
local TRICKLE_INTERVAL_MS = 1000

-- Returns true for only one of all the producers in each interval.
local function takeTurn(name, intervalMs)
  return redis.call("SET", index .. name, 1, "NX", "PX", intervalMs)
end

local function forget(group, id)
  redis.call("ZREM", index .. "due:" .. group, id)
  redis.call("ZREM", index .. "deadlines:" .. group, id)
end

local function isStillDeferred(id, deadline)
  return deadline and tonumber(redis.call("ZSCORE", delayed, id)) == deadline
end

-- Every deadline moves by the same step, so the jobs stay as spread out as they arrived.
local function extendDeadlines(group)
  local deadlines = index .. "deadlines:" .. group
  local soon = nowScore + halfDeferral
  local near = redis.call("ZRANGEBYSCORE", deadlines, 0, soon, "WITHSCORES", "LIMIT", 0, EXTEND_BATCH)
  for position = 1, #near, 2 do
    local id = near[position]
    local deadline = tonumber(near[position + 1])
    if isStillDeferred(id, deadline) then
      local later = math.max(deadline, nowScore) + halfDeferral
      redis.call("ZADD", delayed, later, id)
      redis.call("ZADD", deadlines, later, id)
    else
      forget(group, id)
    end
  end
  if #near == 2 * EXTEND_BATCH then round.hasMoreToExtend = true end
end

-- Gives the oldest jobs their own time back, which has passed. A worker then moves them on as BullMQ always does.
local function release(group, limit)
  local oldest = redis.call("ZRANGEBYSCORE", index .. "due:" .. group, 0, nowScore, "WITHSCORES", "LIMIT", 0, limit)
  local released = 0
  for position = 1, #oldest, 2 do
    local id = oldest[position]
    if isStillDeferred(id, tonumber(redis.call("ZSCORE", index .. "deadlines:" .. group, id))) then
      redis.call("ZADD", delayed, oldest[position + 1], id)
      round.firstReleasedId = round.firstReleasedId or id
      released = released + 1
    end
    forget(group, id)
  end
  return released
end

-- The number of jobs to release now, for the whole queue.
local function releaseAllowance()
  if not takeTurn("released", RELEASE_INTERVAL_MS) then return 0 end
  local ready = redis.call("LLEN", queue .. "wait") + redis.call("LLEN", queue .. "paused")
    + redis.call("ZCARD", queue .. "prioritized") + redis.call("ZCOUNT", delayed, 0, nowScore)
  local window = tonumber(redis.call("GET", index .. "window")) or FIRST_WINDOW
  if ready < window / 2 then
    window = math.min(window * GROWTH, LARGEST_WINDOW)
  elseif ready > window * 0.9 then
    window = math.max(window * SHRINKAGE, FIRST_WINDOW)
  end
  redis.call("SET", index .. "window", window, "PX", WINDOW_LIFETIME_MS)
  local allowance = math.floor(window) - ready
  if allowance > 0 then return allowance end
  -- Deferred jobs must get their turn in a queue that is never empty, too.
  return takeTurn("trickled", TRICKLE_INTERVAL_MS) and 1 or 0
end

local names = redis.call("SMEMBERS", groups)
local dueCounts = {}
local groupsToRelease = 0
for _, group in ipairs(names) do
  dueCounts[group] = redis.call("ZCOUNT", index .. "due:" .. group, 0, nowScore)
  if actions[group] == "release" and dueCounts[group] > 0 then groupsToRelease = groupsToRelease + 1 end
end
local allowance = groupsToRelease > 0 and releaseAllowance() or 0

for _, group in ipairs(names) do
  local action = actions[group]
  local released = 0
  if action == "release" and dueCounts[group] > 0 then
    released = release(group, math.ceil(allowance / groupsToRelease))
    allowance = allowance - released
    groupsToRelease = groupsToRelease - 1
  elseif action == "probe" and takeTurn("no-probe:" .. group, TRICKLE_INTERVAL_MS) then
    released = release(group, 1)
  end
  if action then extendDeadlines(group) end

  local due = index .. "due:" .. group
  local total = redis.call("ZCARD", due)
  round.groups[group] = { total = total, due = redis.call("ZCOUNT", due, 0, nowScore), released = released }
  if total == 0 then redis.call("SREM", groups, group) else keepAlive(group) end
end

local memory = #names > 0 and redis.pcall("INFO", "memory")
if type(memory) == "string" then
  local used = tonumber(memory:match("used_memory:(%d+)"))
  local limit = tonumber(memory:match("maxmemory:(%d+)"))
  if used and limit and limit > 0 then round.memoryShare = used / limit end
end
return cjson.encode(round)
`;

module.exports = { INDEX_JOBS, OVERFLOW_GROUP, OWN_DELAY_OPTION, RUN_ROUND };
