-- Reads a job, after catching up with its parents, its timer and what RQ's tools have done.
local Admission = require 'scheduling/admission'
local Attempt = require 'job/attempt'
local Faults = require 'job/faults'
local Fields = require 'job/fields'
local Job = require 'job/record'
local Line = require 'sessions/line'
local Queue = require 'scheduling/queue'
local Removal = require 'job/removal'
local Repair = require 'job/repair'
local Rq = require 'job/rq'

local Load = {}

local STATE_FOR_RQ = {
  queued = 'queued', created = 'waiting', scheduled = 'waiting', deferred = 'waiting',
  ready_to_enqueue = 'waiting', rate_limited = 'waiting',
}

-- Gives a record to a job that plain RQ enqueued, or whose record was evicted.
local function adopt(id, lane, status)
  call('DEL', KEY.events .. id, KEY.tail .. id, KEY.beats .. id)
  local queue, route = lane:match('^([^@]*)@?(.*)$')
  local retries, size, due_at = Rq.describe(id, lane)
  local fields = {queue = queue, route = route ~= '' and route or nil, adopted = 1,
    blocked = status == 'deferred' and 'parents' or nil, retries = retries}
  local job = Job.create(id, STATE_FOR_RQ[status] or 'waiting', fields, size + 4096)
  if not Fields.is_id(id) then
    Repair.set_aside(job, Fields.wrong_value('its id', id, 'letters, digits, _ and -'))
  end
  if status == 'scheduled' and due_at then Queue.set_timer(job, 'due_at', due_at) end
  return job
end

local function follow_rq(job, status)
  local state = STATE_FOR_RQ[status]
  if not Job.UNFINISHED[job.state] then
    if state then
      ignore_memory_limit()
      Job.unset(job, 'retried')
      Attempt.begin_next(job, state)
      if state == 'queued' then Queue.note_queued(job) end
    end
  elseif status == 'canceled' then
    if not job.kill then
      ignore_memory_limit()
      Attempt.kill(job, 'canceled')
    end
  elseif not job.owner and state ~= job.state then
    ignore_memory_limit()
    Admission.unblock(job)
    if state == 'queued' then return Queue.note_queued(job) end
    if state then return Job.set_state(job, state, {}) end
    Attempt.finish(job, {state = 'lost', reason = 'record_lost',
      message = 'a plain RQ worker took the job, or Redis evicted its record'})
  end
end

local function obey_timer(job)
  if job.due_at and job.state == 'waiting' and tonumber(job.due_at) <= now then
    ignore_memory_limit()
    Queue.add(job)
  elseif job.expires_at and tonumber(job.expires_at) <= now then
    ignore_memory_limit()
    local cause = job.session and 'its session was not free' or 'no worker took it'
    if job.session then
      local obstacle, in_words = Line.obstacle(job)
      if obstacle then
        call('HSET', KEY.turn .. job.id, 'answer', cjson.encode({obstacle = obstacle}))
        cause = in_words
      end
    end
    Attempt.finish(job, {state = 'timed_out', reason = 'queue_timeout',
      message = string.format('%s within %gs', cause, job.queue_timeout / 1000)})
  end
end

function Load.follow_parents(job, woken)
  local obstacle = job.blocked == 'parents' and Admission.consult_parents(job, woken)
  if obstacle then
    Attempt.finish(job, {state = 'skipped', reason = 'dependency', message = obstacle})
  end
end

local function catch_up(id, woken)
  local job = Job.read(id)
  local status, lane = Rq.locate(id)
  if not status then
    if job then Removal.forget(job, 'deleted') end
    return nil
  end
  job = job or adopt(id, lane, status)
  follow_rq(job, status)
  Faults.fail_if_set_aside(job)
  Load.follow_parents(job, woken)
  obey_timer(job)
  return job
end

-- Returns nil for a job that does not exist, or is not Farhand's.
function Load.job(id, woken)
  local problem, job = Faults.try(function() return catch_up(id, woken) end)
  if not problem then return job end
  Faults.give_up_on(id, problem)
  return select(2, Faults.try(function() return catch_up(id) end))
end

-- Returns the time until the next timer is due, or nil without one.
function Load.due_jobs()
  if call('EXISTS', KEY.waking) == 1 then
    Admission.wake_more()
    return 0
  end
  local work = 0
  while work < 100 do
    local id, at = unpack(call('ZRANGE', KEY.timers, 0, 0, 'WITHSCORES'))
    if not id or tonumber(at) > now then return id and at - now end
    ignore_memory_limit()
    call('ZREM', KEY.timers, id)
    work = work + 1 + call('SCARD', Rq.dependencies_key(id)) / 25
    Load.job(id, true)
  end
  return 0
end

return Load
