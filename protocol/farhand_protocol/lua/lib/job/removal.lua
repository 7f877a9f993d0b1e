-- Deletes a job. A worker that still runs it learns so when it next renews.

-- With a `cause`, which gone.lua lists, the user did not ask for it and the outcome may stay.
function Removal.forget(job, cause)
  local id, indexes = job.id, Job.index_keys(job)
  local is_remembered = cause and (cause ~= 'deleted' or job.tags)
  -- What a spoilt record could make fail comes first, so that nothing is released twice.
  local size, oldest_tail = -job.size, (job.oldest_tail or job.attempt) + 0
  Attempt.detach(job)
  Admission.leave_batch(job)
  Admission.review(id)
  Admission.review(Admission.batch_of(job))
  Job.leave_scope(job)
  Archives.release(job.tree)
  Checkpoints.release(job.source)
  Archives.release(job.context)
  Archives.release(job.files)
  Archives.release(job.output)
  if job.adopted then Gone.forget(id) end  -- Users of RQ choose ids, and may use one again.
  if is_remembered then Gone.remember(job, cause) else Archives.discard_kept(job) end
  for _, key in ipairs(indexes) do call('ZREM', key, id) end
  for _, key in ipairs({KEY.ids, KEY.ended, KEY.state .. job.state}) do call('ZREM', key, id) end
  if job.files then call('ZREM', KEY.unfetched, id) end
  if job.session then call('ZREM', KEY.old_turns, id) end
  if cause ~= 'evicted' then Job.free_names(job) end
  call('DEL', KEY.job .. id, KEY.events .. id, KEY.tail .. id, KEY.beats .. id, KEY.holds .. id,
    KEY.input .. id, KEY.turn .. id, KEY.moved .. id)
  Rq.delete(job)
  Requests.forget(id)
  Usage.add(size)
  for attempt = oldest_tail, job.attempt - 1 do
    call('DEL', Job.earlier_tail(job, attempt))
  end
  if Job.UNFINISHED[job.state] and (job.session or job.hosts) then Line.leave(job) end
  Job.announce(job, true)
end
