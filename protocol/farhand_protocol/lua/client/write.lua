-- Adds to a job's input. An entry's id counts the bytes up to its end, and one for the end of file.
-- In:  job id, writer id, the write's number (one higher for each), the most unread bytes,
--      1 for the end of file, data, and optionally the number of the writer's last applied write,
--      1 if this write has been applied before, and 1 if it was sent without waiting for the
--      answer to that last write, which may then have been refused; and the only attempt
--      that may get it, or 0 for any.
-- Out: nil for an unknown job; else 'applied', 'ended', 'closed', 'full' to try again later, or
--      'forgotten N SIZE' if Redis has lost this writer's writes after number N. SIZE is the input
--      that it has had from all writers.
local job, writer, number = Job.read(ARGV[1]), 'writer ' .. ARGV[2], tonumber(ARGV[3])
local window, is_end, data = tonumber(ARGV[4]), ARGV[5] == '1', ARGV[6]
if not job then return nil end
local last = tonumber(call('HGET', KEY.requests .. job.id, writer) or 0)
if number <= last then return 'applied' end
if not Job.UNFINISHED[job.state] then return 'ended' end
local attempt = tonumber(ARGV[10]) or 0
if attempt > 0 and attempt ~= tonumber(job.attempt) then return 'ended' end
if job.input_closed then return 'closed' end

-- A writer's number expires after a day, so its absence proves a loss only if there is no input.
local expected = tonumber(ARGV[7]) or (last > 0 or not job.input_written) and number - 1 or 0
if last == 0 and ARGV[9] ~= '1' and Requests.may_have_dropped(job, 'writer') then
  if ARGV[8] == '1' then return 'applied' end
  expected = 0
end
if last < expected then return string.format('forgotten %d %d', last, job.input_written or 0) end

local unread = (job.input_written or 0) - (job.input_read or 0)
if not is_end and (unread >= RULE.SMALLEST_WINDOW or not job.owner) and Output.is_tight() then
  window = 0
end
if unread >= window and not is_end then
  Lease.reap()  -- Its worker may have died, and nobody else may be looking.
  Load.job(job.id)
  return 'full'
end

local size = is_end and 1 or #data
local position = (job.input_written or 0) + size
call('XADD', KEY.input .. job.id, string.format('%d-%d', job.attempt, position), 'data', data)
Job.save(job, {input_written = position, input_closed = is_end and 1 or nil})
Job.add_size(job, size)
Requests.remember(job, 'writer', writer, number)
if job.owner then
  Inbox.send(job.owner, cjson.encode({type = 'input', job = job.id,
    attempt = tonumber(job.attempt)}))
end
return 'applied'
