-- What keeps a job from its queue: first its parents, then its delay or its batch's limit.
-- Meanwhile RQ shows it as deferred, and RQ's set of its dependencies holds the unmet ones.
local Batches = require 'job/batches'
local Effort = require 'scheduling/effort'
local Gone = require 'job/gone'
local Inbox = require 'workers/inbox'
local Job = require 'job/record'
local Queue = require 'scheduling/queue'
local Rq = require 'job/rq'
local Sets = require 'storage/sets'

local Admission = {}

local RQ_ENDED = {finished = true, failed = true, stopped = true, canceled = true}
local MOST_TOLD, FEW_PARENTS, MOST_REVIEWED = 1000, 8, 100
local FEW_DEPENDANTS = 8

function Admission.parents_of(job)
  local parents = job.after and cjson.decode(job.after) or {}
  for _, id in ipairs(job.after_any and cjson.decode(job.after_any) or {}) do
    table.insert(parents, id)
  end
  return parents
end

-- A job that has gone still exists as a parent for as long as its outcome is remembered.
function Admission.parent_exists(parent)
  if Batches.is_batch(parent) then return Batches.exists(parent) end
  return Rq.exists(parent) or Gone.read(parent)
end

function Admission.unblock(job)
  if not job.blocked then return end
  if job.blocked == 'batch' then call('ZREM', KEY.gate .. job.batch, job.id) end
  if job.blocked ~= 'batch' then
    local parents = call('SMEMBERS', Rq.dependencies_key(job.id))
    for _, parent in ipairs(parents) do call('SREM', Rq.dependents_key(parent), job.id) end
    Effort.spend(#parents)
  end
  Rq.undefer(job)
  Job.unset(job, 'blocked')
end

-- `update -j` outweighs the limit that a batch's jobs were submitted with.
local function batch_limit(job)
  return tonumber(job.batch and recall('GET', KEY.batch_limit .. job.batch) or job.batch_limit)
end

local function wait_at_gate(job, limit)
  Job.save(job, {batch_limit = limit})
  call('ZADD', KEY.gate .. job.batch, job.sequence, job.id)
  Queue.defer(job, 'batch')
end

local function pass_gate(job)
  Admission.unblock(job)
  local limit = batch_limit(job)
  if limit then
    if call('SCARD', KEY.admitted .. job.batch) >= limit then return wait_at_gate(job, limit) end
    call('SADD', KEY.admitted .. job.batch, job.id)
    if not job.batch_limit then Job.save(job, {batch_limit = limit}) end
  end
  local delay = (job.not_before or 0) - now
  if delay <= 0 then return Queue.add(job) end
  Job.set_state(job, 'waiting', {})
  Queue.schedule(job, delay)
end

-- Lets up to `most` of the jobs of this job's batch through the gate, as far as there is room.
function Admission.open_gate(job, most)
  local gate = KEY.gate .. job.batch
  while most > 0 and call('SCARD', KEY.admitted .. job.batch) < batch_limit(job) do
    local id = call('ZRANGE', gate, 0, 0)[1]
    if not id then return end
    call('ZREM', gate, id)
    local next_job = Rq.status(id) == 'deferred' and Job.read(id)
    if next_job then
      pass_gate(next_job)
      most = most - 1
    end
  end
end

-- Gives the job's place to the next of its batch, and to a few more if the limit has been raised.
function Admission.leave_batch(job)
  if job.batch_limit and call('SREM', KEY.admitted .. job.batch, job.id) == 1 then
    Admission.open_gate(job, 8)
  end
end

-- A job that is only queued goes back to the gate. Call `open_gate` afterwards.
function Admission.change_batch_limit(job, limit)
  call('SET', KEY.batch_limit .. job.batch, limit, 'EX', 7 * 86400)
  Job.save(job, {batch_limit = limit})
  if job.state == 'queued' then
    Queue.withdraw(job)
    call('SREM', KEY.admitted .. job.batch, job.id)
    wait_at_gate(job, limit)
  elseif not job.blocked or job.blocked == 'held' then
    call('SADD', KEY.admitted .. job.batch, job.id)
  end
end

-- For a job with dependencies, `Load.job` takes the next step.
function Admission.admit(job)
  local parents = (job.after or job.after_any or job.adopted)
    and call('SMEMBERS', Rq.dependencies_key(job.id)) or {}
  if #parents == 0 then return pass_gate(job) end
  for _, parent in ipairs(parents) do call('SADD', Rq.dependents_key(parent), job.id) end
  Queue.defer(job, 'parents')
end

local function needs_success(job, parent)
  if job.after then return job.after:find(cjson.encode(parent), 1, true) end
  return job.adopted and not Rq.allows_failed_parents(job.id)
end

-- Has a dependant look at its parents. By a timer that is overdue, so that no length of chain makes
-- a script long, and the oldest goes first.
function Admission.wake(id)
  call('ZADD', KEY.timers, tonumber(call('HGET', KEY.job .. id, 'sequence')) or 0, id)
end

local function tell_dependant(job, id)
  if Rq.status(id) ~= 'deferred' then return call('SREM', Rq.dependents_key(job.id), id) end
  local unmet = Rq.dependencies_key(id)
  local is_met = job.state == 'succeeded' or not Job.UNFINISHED[job.state]
    and call('HEXISTS', KEY.job .. id, 'after') + call('HEXISTS', KEY.job .. id, 'adopted') == 0
  if not is_met or call('SCARD', unmet) <= 1
      or call('HGET', KEY.job .. id, 'blocked') ~= 'parents' then
    return Admission.wake(id)
  end
  -- It has others to wait for, and need not look at them all again.
  call('SREM', unmet, job.id)
  call('SREM', Rq.dependents_key(job.id), id)
end

local function tell_all(job, ids)
  for _, id in ipairs(ids) do tell_dependant(job, id) end
  Effort.spend(6 * #ids)
end

-- Many are left to `wake_more`. If the job `is_going`, so is RQ's set of them, which is moved.
function Admission.wake_dependants(job, is_going)
  local key = Rq.dependents_key(job.id)
  local count = call('SCARD', key)
  if count == 0 then return end
  if count <= (Effort.is_used_up() and FEW_DEPENDANTS or MOST_TOLD) then
    tell_all(job, call('SMEMBERS', key))
  else
    if is_going then call('RENAME', key, KEY.waking .. ':' .. job.id) end
    call('RPUSH', KEY.waking, (is_going and 'moved 0 ' or 'kept 0 ') .. job.id)
  end
  Inbox.poke(Rq.lane_of(job))
end

-- Tells a page of the dependants that `wake_dependants` has left.
function Admission.wake_more()
  ignore_memory_limit()
  local where, cursor, id = call('LPOP', KEY.waking):match('^(%a+) (%d+) (.*)$')
  if not id then return end
  local key = where == 'moved' and KEY.waking .. ':' .. id or Rq.dependents_key(id)
  local ids, next_cursor = Sets.page(key, cursor, MOST_TOLD)
  if next_cursor ~= '0' then call('LPUSH', KEY.waking, where .. ' ' .. next_cursor .. ' ' .. id) end
  tell_all({id = id, state = call('HGET', KEY.job .. id, 'state') or 'waiting'}, ids)
  for _, told in ipairs(where == 'moved' and ids or {}) do call('SREM', key, told) end
end

local function wake_for_batch(batch, lane)
  Admission.wake_dependants({id = batch, state = 'waiting', queue = lane})
end

-- Wakes those that wait for this job's batch, if its end has settled anything for them.
function Admission.note_end_in_batch(job)
  local batch = Batches.of(job)
  if batch and Batches.has_dependants(batch) and (not Batches.is_unfinished(batch)
      or job.state ~= 'succeeded' and Batches.has_begun_to_fail(batch)) then
    wake_for_batch(batch, Rq.lane_of(job))
  end
end

-- Call this before deleting a job, so that the batch's dependants still see its failure.
-- Returns whether there are any.
function Admission.note_removal_from_batch(job)
  local batch = Batches.of(job)
  if not (batch and Batches.has_dependants(batch)) then return false end
  if Batches.has_begun_to_fail(batch) then wake_for_batch(batch, Rq.lane_of(job)) end
  return true
end

-- A batch can also end without a job's end: when its `map` stops queueing, or RQ deletes a job.
function Admission.review_batches()
  for _, batch in ipairs(call('ZRANGE', KEY.awaited, 0, MOST_REVIEWED - 1)) do
    call('ZADD', KEY.awaited, now, batch)
    if not Batches.has_dependants(batch) then
      if not Batches.exists(batch) then Batches.forget(batch) end
    elseif Batches.has_begun_to_fail(batch)
        or not Batches.is_unfinished(batch) and call('EXISTS', KEY.waking) == 0 then
      wake_for_batch(batch, 'default')
    end
  end
end

-- These two return whether the parent is out of the job's way, and the reason if it never will be.
local function consult_batch(job, batch, woken)
  local has_ended = not Batches.is_unfinished(batch)
  for _, parent in ipairs((has_ended or woken) and job.after and cjson.decode(job.after) or {}) do
    local failure = parent == batch and Batches.failure(batch)
    if failure then return true, string.format('it needs %s, which %s', batch, failure) end
  end
  return has_ended
end

local function consult_job(job, parent)
  local status = Rq.status(parent)
  local gone = not status and Gone.read(parent)
  if gone then status = gone.state == 'succeeded' and 'finished' or 'failed' end
  -- RQ calls a job canceled while its processes are still being ended.
  if status and not (RQ_ENDED[status] and call('HEXISTS', KEY.job .. parent, 'owner') == 0) then
    return false
  end
  return true, status ~= 'finished' and needs_success(job, parent)
    and string.format('it needs job %s, which %s', parent,
      status and 'did not succeed' or 'was removed')
end

-- Lets the job go on if its parents allow it. Returns the reason if they never can. With many
-- parents it looks only when it has been `woken`.
function Admission.consult_parents(job, woken)
  local unmet = Rq.dependencies_key(job.id)
  if not woken and call('SCARD', unmet) > FEW_PARENTS then return end
  for _, parent in ipairs(call('SMEMBERS', unmet)) do
    local consult = Batches.is_batch(parent) and consult_batch or consult_job
    local is_settled, obstacle = consult(job, parent, woken)
    if is_settled then
      ignore_memory_limit()
      if obstacle then return obstacle end
      call('SREM', unmet, parent)
      call('SREM', Rq.dependents_key(parent), job.id)
    end
  end
  if call('EXISTS', unmet) == 0 then pass_gate(job) end
end

return Admission
