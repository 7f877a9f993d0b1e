-- Drops the input that a job has been given, which makes room for its writers.
-- In:  job id, worker id, attempt, the position reached, 1 if the job has closed its stdin.
-- Out: nothing.
local job, position, closed = Job.read(ARGV[1]), tonumber(ARGV[4]), ARGV[5] == '1'
if not Job.is_owned(job, ARGV[2], ARGV[3]) then return end

if closed then
  position = tonumber(job.input_written or 0)
  Job.save(job, {input_closed = 1})
end
local consumed = position - (job.input_read or 0)
if consumed > 0 then
  call('XTRIM', KEY.input .. job.id, 'MINID', string.format('%d-%d', job.attempt, position + 1))
  Job.save(job, {input_read = position})
  Job.add_size(job, -consumed)
end
call('PUBLISH', KEY.settled .. job.id, '')
