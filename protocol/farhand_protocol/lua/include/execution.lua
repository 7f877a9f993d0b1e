-- Who runs an attempt: the owner in the record, and the execution that RQ's tools show.
--#include queue

local function execution_id(job)
  return job.id .. ':' .. job.attempt
end

local function take_ownership(job, worker, claim_number)
  clear_timer(job)
  set_state(job, 'running',
    {owner = worker.id, worker = worker.name, claim = claim_number, started_at = now})
  call('SADD', KEY.owned .. worker.id, job.id)

  local execution, date = execution_id(job), rq_now()
  call('HSET', RQ.job .. job.id,
    'status', 'started', 'worker_name', worker.id, 'started_at', date, 'last_heartbeat', date)
  call('HSET', RQ.execution .. execution, 'id', job.attempt, 'job_id', job.id,
    'worker_name', worker.id, 'created_at', clock[1], 'last_heartbeat', clock[1])
  -- With +inf RQ's own clean-up never takes the job for abandoned.
  call('ZADD', RQ.started .. rq_queue(job), '+inf', execution)
  call('ZADD', RQ.executions .. job.id, '+inf', job.attempt)
  call('SADD', RQ.worker .. worker.id .. ':executions', execution)
end

local function end_ownership(job)
  local execution = execution_id(job)
  call('SREM', KEY.owned .. job.owner, job.id)
  call('SREM', RQ.worker .. job.owner .. ':executions', execution)
  call('ZREM', RQ.started .. rq_queue(job), execution)
  call('DEL', RQ.execution .. execution, RQ.executions .. job.id)
  unset(job, 'owner', 'claim', 'starved')
end
