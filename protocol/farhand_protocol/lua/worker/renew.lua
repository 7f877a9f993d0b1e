-- Registers a worker or extends its lease, reaps others, compares its jobs with Redis's, and stops
-- its sessions that have been idle for too long.
-- In:  worker id, its description as JSON, the number of the last claim that it has had answered,
--      then a job id and an attempt for everything that it runs.
-- Out: for each of those, 'keep', 'drop' (no longer its own), or a kill request as JSON.
local Attempt = require 'job/attempt'
local Faults = require 'job/faults'
local Inbox = require 'workers/inbox'
local Job = require 'job/record'
local Lanes = require 'scheduling/lanes'
local Lease = require 'workers/lease'
local Limits = require 'scheduling/limits'
local Line = require 'sessions/line'
local Load = require 'job/load'
local Rq = require 'job/rq'
local Seats = require 'sessions/seats'
local Worker = require 'workers/record'

local MANY_JOBS = 100

local id, description, last_claim = ARGV[1], cjson.decode(ARGV[2]), tonumber(ARGV[3])

local function register()
  description.queues = cjson.encode(description.queues)
  description.labels = cjson.encode(description.labels)
  if not description.draining and call('EXISTS', KEY.drained .. id) == 1 then
    description.draining = 1
    Inbox.send(id, '{"type":"drain"}')
  end
  -- With a new secret it may be able to serve lanes that were parked.
  if (call('HGET', KEY.worker .. id, 'abilities') or '') ~= (description.abilities or '') then
    description.reviewed = 0
  end
  write_hash(KEY.worker .. id, description)
  if description.disk then
    call('HSET', KEY.disks, description.disk, id)
    if call('EXISTS', KEY.on_disk .. description.disk) == 1 then
      call('HSET', KEY.disks_seen, description.disk, now)
    end
  end
  call('SET', KEY.format, FORMAT_VERSION, 'NX')
  return Worker.read(id)
end

ignore_memory_limit()
local worker = register()
Worker.extend_lease(worker)
Lease.reap()

-- For a worker with many jobs, since loading one takes four times as long.
local function is_undisturbed(job_id, attempt)
  local job = redis.pcall('HMGET', KEY.job .. job_id, 'owner', 'attempt', 'kill', 'set_aside')
  return job[1] == id and job[2] == attempt and not (job[3] or job[4])
    and Rq.locate(job_id) == 'started'
end

local verdicts, running = {}, {}
for i = 4, #ARGV, 2 do
  local verdict = #ARGV > 2 * MANY_JOBS and is_undisturbed(ARGV[i], ARGV[i + 1]) and 'keep'
  local job = not verdict and Load.job(ARGV[i]) or nil
  if Job.is_owned(job, id, ARGV[i + 1]) then
    verdict = job.kill and cjson.encode({type = 'kill', grace = tonumber(job.kill_grace)}) or 'keep'
  end
  if verdict then running[ARGV[i]] = true end
  verdicts[#verdicts + 1] = verdict or 'drop'
end

-- Redis can forget a finish in a failover, and nobody would ever end that job.
for _, job_id in ipairs(call('SMEMBERS', KEY.owned .. id)) do
  if not running[job_id] then
    local job = Load.job(job_id)
    if not job or job.owner ~= id then
      call('SREM', KEY.owned .. id, job_id)
      if not (job and job.owner) then Limits.give_back_any(job_id) end
    elseif tonumber(job.claim or 0) <= last_claim then
      Faults.contain(job_id, function()
        Attempt.finish(job, {state = 'lost', reason = 'record_lost',
          message = 'its worker no longer runs it, and Redis has no outcome for it'})
      end)
    end
  end
end

local idle = call('ZRANGEBYSCORE', KEY.hosted .. id, 0, '(+inf', 'WITHSCORES')
for i = 1, #idle, 2 do
  local expiry = tonumber(call('HGET', KEY.session .. idle[i], 'idle_expiry')) or 0
  local reason = worker.draining and 'worker_draining'
    or now - idle[i + 1] >= expiry and 'session_idle'
  if reason then Seats.stop_process(Seats.read_session(idle[i]) or {}, reason) end
end
-- A drain does not wait for what a shell has in the background.
for _, key in ipairs(worker.draining and call('ZRANGE', KEY.hosted .. id, 0, -1) or {}) do
  Line.advance(key)
end
Line.review_the_unplaced()

-- Last, since loading a job can open or close a lane.
local lanes = Lanes.refresh(worker, description.reviewed == 0)
Rq.register_worker(worker, lanes, Worker.state(worker))
return verdicts
