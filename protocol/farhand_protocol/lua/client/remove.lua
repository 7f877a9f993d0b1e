-- Deletes a job that has ended, or what is remembered of one that has gone.
-- In:  job id.
-- Out: nil if it is gone; the state that keeps it; 'reading' if a reader holds its output;
--      'needed' if a batch that waits for it is still being queued;
--      'files_needed' if a job that needs its files has not ended; or
--      'again' to be called again, while its dependants have yet to learn how it ended.
local Admission = require 'scheduling/admission'
local Gone = require 'job/gone'
local Job = require 'job/record'
local Lease = require 'workers/lease'
local Load = require 'job/load'
local Output = require 'storage/output'
local Removal = require 'job/removal'
local Rq = require 'job/rq'
local Search = require 'job/search'

-- A reader that is stopped renews nothing, but unlike a dead one it still has its connection.
local function has_reader(job)
  for _, hold in pairs(Output.stored_holds(job)) do
    if now <= hold.renewed_at + hold.timeout_ms or Job.has_followers(job) then return true end
  end
  return false
end

Lease.reap()
local job = Load.job(ARGV[1])
if not job then return Gone.forget(ARGV[1]) end
if Job.UNFINISHED[job.state] then return job.state end
if has_reader(job) then return 'reading' end
-- Its end made their timers due. Those that plain RQ has enqueued since have none.
if call('EXISTS', Rq.dependents_key(job.id)) == 1 and Load.due_jobs() == 0 then return 'again' end
for _, id in ipairs(call('SMEMBERS', Rq.dependents_key(job.id))) do
  if (Load.job(id, true) or {}).blocked == 'reserved' then return 'needed' end
end
ignore_memory_limit()
if Admission.note_removal_from_batch(job) and Load.due_jobs() == 0 then return 'again' end
if job.files and Search.unfinished({KEY.needed_by .. job.id}) then return 'files_needed' end
Removal.forget(job)
