-- Puts a job on its queue and wakes a worker.
-- In:  id, RQ's `data`, description, the record as JSON, a delay in ms, a hold as JSON or '', and
--      how many bytes of Farhand's data do not count against its limit.
--      For a turn, also its session's set-up as JSON, and the `data` of its process or ''.
-- Out: {'accepted', id}, or a refusal and its subject: store/replies.py explains each.
local id, record = ARGV[1], cjson.decode(ARGV[4])
local given = {data = ARGV[2], description = ARGV[3], delay = tonumber(ARGV[5]),
  uncounted = ARGV[7], setup = ARGV[8] and cjson.decode(ARGV[8]), process = ARGV[9]}

local job, hold = nil, ARGV[6] ~= '' and cjson.decode(ARGV[6])
record.brief_hold = hold and not hold.until_released and hold.id or nil
if call('EXISTS', KEY.job .. id) == 1 then
  job = not record.reserved and Load.job(id)
  if not (job and job.blocked == 'reserved') then return {'accepted', id} end
  if job.scope ~= record.scope then Job.leave_scope(job) end  -- The reservation had its own.
  if record.brief_hold then Job.save(job, {brief_hold = record.brief_hold}) end
  Admission.unblock(job)
  Admission.admit(job)
elseif record.idempotency_key then
  local earlier = call('HGET', KEY.idempotency, record.idempotency_key)
  job = earlier and (Load.job(earlier) or Gone.read(earlier))
  if job and job.fingerprint ~= record.fingerprint then return {'conflict', job.id} end
end

if not job then
  local refusal = Submission.refuse(record, given)
  if refusal then return refusal end
  job = Faults.contain(id, Submission.store, id, record, given)
    or assert(Job.read(id), 'bad record')
end
if job and hold and not job.gone then Output.set_hold(job, hold) end
return {'accepted', job and job.id or id}
