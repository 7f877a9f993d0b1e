-- Puts a job on its queue and wakes a worker.
-- In:  id, RQ's `data`, description, the record as JSON, 1 for the front, a hold as JSON or ''.
-- Out: {'accepted', id}, or {'conflict', id} if the idempotency key belongs to a different job.
--#include load
--#include output

local id, data, description, record, front, hold = unpack(ARGV)
record = cjson.decode(record)

local function accept(job)
  if hold ~= '' then set_hold(job, cjson.decode(hold)) end
  return {'accepted', job.id}
end

if call('EXISTS', KEY.job .. id) == 1 then return {'accepted', id} end

if record.idempotency_key then
  local earlier_id = call('HGET', KEY.idempotency, record.idempotency_key)
  local earlier = earlier_id and load_job(earlier_id)
  if earlier then
    if earlier.fingerprint ~= record.fingerprint then return {'conflict', earlier.id} end
    return accept(earlier)
  end
  call('HSET', KEY.idempotency, record.idempotency_key, id)
end

local job = create_job(id, 'queued', record, #data)
local queue, date = rq_queue(job), rq_now()
call('HSET', RQ.job .. id, 'data', data, 'description', description, 'origin', queue,
  'status', 'queued', 'created_at', date, 'enqueued_at', date, 'timeout', -1)
call('SADD', RQ.queues, RQ.queue .. queue)
call(front == '1' and 'LPUSH' or 'RPUSH', RQ.queue .. queue, id)
poke(job.queue)
return accept(job)
