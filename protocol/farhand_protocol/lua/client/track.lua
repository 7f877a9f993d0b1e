-- Looks at the worker of a job that needs no slot. A job that still waits follows its workspace.
-- In:  job id, and 1 to end the job if it waits for a worker that is away.
-- Out: 'waiting', or 'away' if its worker does not answer; once it has started 'running', or
--      'leaving' if its worker is draining, or 'silent'; and else 'ended'.
Lease.reap()
local job = Load.job(ARGV[1])
if job and job.owner then
  if Worker.is_silent(job.owner) then return 'silent' end
  return call('HGET', KEY.worker .. job.owner, 'draining') and 'leaving' or 'running'
end
if not (job and job.blocked == 'workspace') then return 'ended' end

local target, worker_id = Queue.slotless_target(job)
if worker_id then
  if target ~= job.sent_to then Queue.add(job) end
  return 'waiting'
end
if ARGV[2] ~= '1' then return 'away' end

local record = job.beside and KEY.job .. job.beside
  or job.workspace and KEY.workspace .. job.workspace
local name = record and call('HGET', record, 'worker')
Faults.contain(job.id, Attempt.finish, job, {state = 'lost', reason = 'worker_lost',
  message = 'its worker ' .. (name and name .. ' ' or '') .. 'is not online, so nothing was run'})
return 'ended'
