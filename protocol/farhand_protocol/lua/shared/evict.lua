-- Deletes an ended job for retention, unless something still uses it.
-- In:  job id, and the cause: 'evicted' or 'expired'.
-- Out: nil if the job stays among the ended ones, else the size of Farhand's data.
local id, cause = ARGV[1], ARGV[2]

local function is_in_use(job)
  -- Whoever waits for a tag listens on that tag's channel, in place of each job's.
  local channels, batch = {KEY.news .. id, KEY.settled .. id}, Admission.batch_of(job)
  for _, tag in ipairs(Job.tags(job)) do channels[#channels + 1] = KEY.settled .. tag end
  for i, readers in ipairs(call('PUBSUB', 'NUMSUB', unpack(channels))) do
    if i % 2 == 0 and readers > 0 then return true end
  end
  return Output.read_holds(job) or Admission.review(id)
    or batch and call('ZCARD', KEY.tag .. batch) == 1 and Admission.review(batch)
    or call('EXISTS', KEY.needed_by .. id) == 1 and Search.unfinished(KEY.needed_by .. id)
end

return Faults.insist(id, function()
  local job = Load.job(id)
  if job and not Job.UNFINISHED[job.state] then
    if is_in_use(job) then return nil end
    if job.session and Objects.has_store() and now - job.finished_at < RULE.KEEP_SESSIONS then
      call('ZADD', KEY.old_turns, job.finished_at, id)
      call('ZREM', KEY.ended, id)
      return Usage.total()
    elseif cause == 'expired' or job.fetched or not job.files then
      Removal.forget(job, cause)
    else  -- Files that nobody has fetched only ever expire.
      call('ZADD', KEY.unfetched, call('ZSCORE', KEY.ended, id) or job.finished_at, id)
    end
  end
  call('ZREM', KEY.ended, id)
  call('ZREM', KEY.old_turns, id)
  return Usage.total()
end)
