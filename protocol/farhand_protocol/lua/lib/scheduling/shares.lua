-- Ranks users, and each user's batches, for fair share: first by how many jobs they have running,
-- and then by how long ago one of theirs started. One score holds both.
local Flow = require 'scheduling/flow'

local Shares = {}

local ONE_RUNNING = 2 ^ 45
-- Times are in sixteenths of a millisecond since 2026. Each start in one script gets the next.
local TICKS = 16
local time = math.floor(((clock[1] - 1767225600) * 1000 + clock[2] / 1000) * TICKS) % ONE_RUNNING

local scores = {}  -- Those that this script has read or written, or false for none.

local function members(user, batch)
  return user, user .. '\n' .. batch
end

local function score_of(member)
  if scores[member] == nil then scores[member] = call('ZSCORE', KEY.shares, member) end
  return scores[member]
end

-- The user's score and the batch's. One that has never been served goes first, by submission.
function Shares.scores(user, batch, sequence)
  local of_user, of_batch = members(user, batch)
  return score_of(of_user) or sequence - ONE_RUNNING, score_of(of_batch) or sequence - ONE_RUNNING
end

-- Stores the scores, also wherever order.lua has filed this user's lanes.
local function store(user, batch, user_score, batch_score)
  local of_user, of_batch = members(user, batch)
  scores[of_user], scores[of_batch] = user_score, batch_score
  call_later('ZADD', KEY.shares, user_score, of_user)
  call_later('ZADD', KEY.shares, batch_score, of_batch)
  for _, level in ipairs(recall('SMEMBERS', KEY.levels .. user)) do
    call('ZADD', KEY.order .. level, 'XX', user_score, user)
    call('ZADD', KEY.order .. level .. '\n' .. user, 'XX', batch_score, batch)
  end
end

local function with_one_more(score)
  return (math.floor(math.max(score, 0) / ONE_RUNNING) + 1) * ONE_RUNNING + time
end

local function with_one_less(score)
  return tonumber(score) >= ONE_RUNNING and score - ONE_RUNNING or math.max(score, 0)
end

function Shares.count_start(job)
  local user, batch = Flow.owner_of(job)
  local user_score, batch_score = Shares.scores(user, batch, 0)
  store(user, batch, with_one_more(user_score), with_one_more(batch_score))
  time = time + 1
end

function Shares.count_end(job)
  local user, batch = Flow.owner_of(job)
  local user_score, batch_score = Shares.scores(user, batch, 0)
  store(user, batch, with_one_less(user_score), with_one_less(batch_score))
end

-- Forgets the users and batches that have started nothing for this many milliseconds.
function Shares.forget_idle(idle_for)
  local idle = call('ZRANGEBYSCORE', KEY.shares, '-inf', time - idle_for * TICKS, 'LIMIT', 0, 2000)
  if #idle > 0 then call('ZREM', KEY.shares, unpack(idle)) end
  scores = {}
end

return Shares
