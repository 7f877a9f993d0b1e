-- Deletes a job that has ended, or what is remembered of one that has gone.
-- In:  job id, and 1 if its dependants and those of its batch have just been told of it.
-- Out: nil if it is gone; the state that keeps it; 'reading' if a reader holds its output;
--      'needed' if a batch that waits for it is still being queued; 'files_needed' if a job that
--      needs its files has not ended; or {its id, its batch} if their dependants must be told.
-- A reader that is stopped renews nothing, but unlike a dead one it still has its connection.
local function has_reader(job)
  for _, hold in pairs(Output.stored_holds(job)) do
    if now <= hold.renewed_at + hold.timeout_ms or Job.has_followers(job) then return true end
  end
  return false
end

local function remove(id)
  local job = Load.job(id)
  if not job then return Gone.forget(id) end
  if Job.UNFINISHED[job.state] then return job.state end
  if has_reader(job) then return 'reading' end
  local batch, is_awaited = Admission.batch_of(job), Admission.review(id)
  if ARGV[2] ~= '1' and (is_awaited or Admission.review(batch)) then return {id, batch} end
  if is_awaited then return 'needed' end
  if job.files and Search.unfinished(KEY.needed_by .. id) then return 'files_needed' end
  Removal.forget(job)
end

Lease.reap()
return Faults.insist(ARGV[1], remove, ARGV[1])
