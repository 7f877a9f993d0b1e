-- Tells jobs how a parent that they wait for has turned out.
-- In:  the parent, why it cannot count as a success or '', 1 if it has ended, the job whose RQ
--      status shows that or '', that status, then the dependants.
-- Out: nothing. If that job has been retried meanwhile, nobody is told.
local parent, failure, has_ended, witness, status = unpack(ARGV, 1, 5)
if witness ~= '' and (Rq.status(witness) or '') ~= status then return end

local function needs_success(job)
  for _, id in ipairs(cjson.decode(job.after or '[]')) do
    if id == parent then return true end
  end
  return job.adopted and not Rq.allows_failed_parents(job.id)
end

local function tell(id)
  local unmet = Rq.dependencies_key(id)
  -- A job that has others to wait for need not be loaded.
  local is_simple = failure == '' and call('SCARD', unmet) > 1
    and call('HGET', KEY.job .. id, 'blocked') == 'parents'
  local job = not is_simple and Load.job(id) or {}
  if job.blocked == 'reserved' then return end
  if job.blocked == 'parents' and failure ~= '' and needs_success(job) then
    Attempt.finish(job, {state = 'skipped', reason = 'dependency', message = failure})
  elseif job.blocked == 'parents' and has_ended ~= '1' then
    return
  elseif call('SREM', unmet, parent) == 1 and job.blocked == 'parents' then
    if call('EXISTS', unmet) == 0 then Admission.pass_gate(job) end
  end
  call('SREM', Rq.dependents_key(parent), id)
end

for i = 6, #ARGV do Faults.contain(ARGV[i], tell, ARGV[i]) end
