-- The one way in which an attempt ends, and the one way in which another begins.
--#include execution

local LAST_NUMBER = '9999999999999'
local RQ_RESULT_TYPE = {finished = 1, failed = 2, stopped = 3}

local function rq_status_for(job)
  if job.state == 'succeeded' then return 'finished' end
  if job.state == 'skipped' or job.reason == 'canceled' then return 'canceled' end
  if job.state == 'killed' then return job.started_at and 'stopped' or 'canceled' end
  return 'failed'
end

local function finish_in_rq(job)
  local status = rq_status_for(job)
  local fields = {status = status, ended_at = rq_now()}
  if status ~= 'finished' then
    fields.exc_info = job.state .. ': ' .. (job.message or job.signal
      or job.exit_code and 'exit code ' .. job.exit_code or job.reason)
  end
  write_hash(RQ.job .. job.id, fields)
  -- Job.cancel() may have come just as the command ended by itself.
  call('ZREM', RQ.canceled .. rq_queue(job), job.id)
  call('ZADD', RQ[status == 'stopped' and 'failed' or status] .. rq_queue(job), '+inf', job.id)
  -- A result costs 4 KB, so only a job that RQ enqueued gets one. MA== is the exit code 0.
  if job.adopted and RQ_RESULT_TYPE[status] then
    local value = status == 'finished' and {'return_value', 'MA=='} or {}
    call('XADD', RQ.results .. job.id, 'MAXLEN', 10, '*',
      'type', RQ_RESULT_TYPE[status], unpack(value))
  end
end

-- A stream reserves 4 KB for entries to come. A copy does not.
local function compact_events(job)
  if (job.stdout or 0) + (job.stderr or 0) < 4096 and call('XLEN', KEY.events .. job.id) < 100 then
    call('COPY', KEY.events .. job.id, KEY.events, 'REPLACE')
    call('RENAME', KEY.events, KEY.events .. job.id)
  end
end

-- `outcome` has a state, and may have a reason, message, exit_code, signal and leftovers.
local function finish(job, outcome)
  if job.kill and (outcome.state == 'lost' or outcome.state == 'killed') then
    outcome.state, outcome.reason = 'killed', job.kill
  end
  if job.owner then end_ownership(job) else withdraw(job) end

  local entry = {type = 'finished', final = true,
    stdout = tonumber(job.stdout or 0), stderr = tonumber(job.stderr or 0)}
  for name, value in pairs(outcome) do entry[name] = value end
  add_entry(job, LAST_NUMBER, cjson.encode(entry))
  compact_events(job)

  outcome.finished_at = now
  set_state(job, outcome.state, outcome)
  call('ZADD', KEY.ended, now, job.id)
  finish_in_rq(job)
  announce(job, true)
end

local function begin_next_attempt(job, state)
  unset(job, 'reason', 'message', 'exit_code', 'signal', 'leftovers', 'worker', 'started_at',
    'finished_at', 'kill', 'kill_grace', 'number', 'stdout', 'stderr', 'truncated', 'tail_limit')
  call('DEL', KEY.tail .. job.id, KEY.beats .. job.id)
  call('ZREM', KEY.ended, job.id)
  for _, registry in ipairs({RQ.finished, RQ.failed, RQ.canceled}) do
    call('ZREM', registry .. rq_queue(job), job.id)
  end
  set_state(job, state, {attempt = job.attempt + 1})
end
