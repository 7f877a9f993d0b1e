-- Deletes the oldest ended jobs. Those whose files nobody has fetched only ever expire.
local Batches = require 'job/batches'
local Faults = require 'job/faults'
local Job = require 'job/record'
local Load = require 'job/load'
local Output = require 'storage/output'
local Removal = require 'job/removal'
local Rq = require 'job/rq'
local Search = require 'job/search'
local Usage = require 'storage/usage'

local Budget = {}

-- Old jobs go before the budget is reached, so that running jobs' tails seldom have to shrink.
local EVICT_ABOVE = 0.9
-- Whoever submitted a job should get the chance to ask how it ended, so a fresh one goes only if
-- it is large and shrinking the tails has not been enough.
local FRESH_FOR, FRESH_UP_TO, EVICT_FRESH_ABOVE = 60000, 65536, 1.05

local function is_crowded(budget, share)
  return Usage.total() > (share or EVICT_ABOVE) * budget
end

local function is_spared_while_fresh(job, budget, for_files)
  if for_files and (job.files or job.tree) then return false end
  return tonumber(job.size) <= FRESH_UP_TO or not is_crowded(budget, EVICT_FRESH_ABOVE)
end

-- Whoever waits for a tag listens on that tag's channel, in place of each job's.
local function is_tag_awaited(job)
  for key, value in pairs(cjson.decode(job.tags)) do
    if call('PUBSUB', 'NUMSUB', KEY.settled .. key .. '=' .. value)[2] > 0 then return true end
  end
  local batch = Batches.of(job)
  return batch and Batches.has_dependants(batch) and call('ZCARD', KEY.tag .. batch) == 1
end

local function is_wanted(job)
  local readers = call('PUBSUB', 'NUMSUB', KEY.news .. job.id, KEY.settled .. job.id)
  return readers[2] + readers[4] > 0 or Output.read_holds(job) ~= nil
    or call('EXISTS', Rq.dependents_key(job.id)) == 1
    or job.tags and is_tag_awaited(job)
    or call('EXISTS', KEY.needed_by .. job.id) == 1 and Search.unfinished({KEY.needed_by .. job.id})
end

-- Returns whether it has left the list of ended jobs.
local function forget_unless_wanted(job, ended_at, has_expired)
  if is_wanted(job) then return false end
  if has_expired or job.fetched or not job.files then
    Removal.forget(job, has_expired and 'expired' or 'evicted', ended_at)
  else  -- Moved aside, so that no later search has to pass it again.
    call('ZREM', KEY.ended, job.id)
    call('ZADD', KEY.unfetched, ended_at, job.id)
  end
  return true
end

-- Looks at `count` jobs after the oldest `passed`. Returns how many have now been passed over, or
-- nil if there is no need to go on; and whether it removed any. `for_files` says that an upload
-- would fail otherwise.
function Budget.evict(keep, budget, passed, count, for_files)
  local ended = call('ZRANGE', KEY.ended, passed, passed + count - 1, 'WITHSCORES')
  local has_removed = false
  for i = 1, #ended, 2 do
    local age = now - ended[i + 1]
    local is_fresh = age < math.min(keep, FRESH_FOR)
    if age < keep and not is_crowded(budget, is_fresh and not for_files and EVICT_FRESH_ABOVE) then
      return nil, has_removed
    end
    local job = Load.job(ended[i])
    local function forget() return forget_unless_wanted(job, ended[i + 1], age >= keep) end
    if not job or Job.UNFINISHED[job.state] then
      call('ZREM', KEY.ended, ended[i])
      has_removed = true
    elseif is_fresh and is_spared_while_fresh(job, budget, for_files)
        or not Faults.contain(job.id, forget) then
      passed = passed + 1
    else
      has_removed = true
    end
  end
  return #ended == 2 * count and passed or nil, has_removed
end

-- Looks at the oldest jobs, and then goes on where it was among those that it has had to keep.
-- Returns whether it removed any, and so should be called again.
function Budget.evict_some(keep, budget)
  local expired = call('ZRANGEBYSCORE', KEY.unfetched, 0, now - keep, 'WITHSCORES', 'LIMIT', 0, 50)
  for i = 1, #expired, 2 do
    call('ZREM', KEY.unfetched, expired[i])
    call('ZADD', KEY.ended, expired[i + 1], expired[i])
  end
  local passed, has_removed = Budget.evict(keep, budget, 0, 50)
  if has_removed or not passed then return has_removed end
  passed = math.max(passed, tonumber(call('HGET', KEY.upkeep, 'passed')) or 0)
  passed, has_removed = Budget.evict(keep, budget, passed, 200)
  call('HSET', KEY.upkeep, 'passed', passed or 0)
  return has_removed
end

-- For a script that has just added data, which can come faster than the upkeep.
function Budget.make_room(count, for_files)
  local budget = Usage.budget()
  if budget and is_crowded(budget) then
    Budget.evict(math.huge, budget, 0, count or 8, for_files)
  end
end

-- Returns the limit on Farhand's data if `extra` bytes would take it past this share of it.
function Budget.passed_limit(share, extra)
  local most = Usage.limit()
  return Usage.total() + extra > share * most and most
end

-- The data of jobs that run, or whose reader is still behind. It has bounds of its own.
local live_bytes
local function count_live_bytes()
  if live_bytes then return live_bytes end
  local count_in = function(id)
    live_bytes = live_bytes + (tonumber(call('HGET', KEY.job .. id, 'size')) or 0)
  end
  live_bytes = 0
  for _, state in ipairs({'running', 'paused'}) do
    for _, id in ipairs(call('ZRANGE', KEY.state .. state, 0, 4999)) do count_in(id) end
  end
  for _, id in ipairs(call('ZREVRANGE', KEY.ended, 0, 499)) do
    if call('EXISTS', KEY.holds .. id) == 1 then count_in(id) end
  end
  return live_bytes
end

-- Returns the limit on Farhand's data if it leaves no room for another job. What running jobs
-- write and are sent must not shut new ones out.
function Budget.refuses_submits()
  return Budget.passed_limit(1.1, 0) and Budget.passed_limit(1.1, -count_live_bytes())
end

-- Returns the budget if files that nobody has fetched leave no room for `extra` bytes more of them
-- within this share of it. Files stop short of the budget, where running jobs lose output.
function Budget.refuses_files(share, extra)
  local budget = Usage.budget()
  local function is_over()
    local over = Usage.total() + extra - share * budget
    return over > 0 and over > count_live_bytes()
  end
  if not (budget and is_over()) then return false end
  Budget.make_room(200, true)
  return call('EXISTS', KEY.unfetched) == 1 and is_over() and budget
end

return Budget
