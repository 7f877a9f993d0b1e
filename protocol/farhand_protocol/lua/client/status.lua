-- Reads jobs, after reaping an expired lease and obeying timers. It stops early if the records are
-- large, and the caller asks again for the rest.
-- In:  job ids.
-- Out: for each, nil or {its record as JSON, RQ's `data` if the record lacks the command}.
local MOST_BYTES = 256 * 1024

Lease.reap()
Load.due_jobs()
local statuses, bytes = {}, 0
for i, id in ipairs(ARGV) do
  local job = Load.job(id)
  if job and job.state == 'queued' and Rq.count_queued((select(2, Rq.locate(id)))) == 0 then
    Faults.contain(id, Attempt.finish, job, {state = 'lost', reason = 'record_lost',
      message = 'it was taken off its queue, or Redis evicted the queue'})
  end
  job = job or Gone.read(id)
  statuses[i] = job and {cjson.encode(job), not job.command and Rq.data(id) or ''} or false
  bytes = bytes + (job and #statuses[i][1] + #statuses[i][2] or 0)
  if bytes > MOST_BYTES then break end
end
return statuses
