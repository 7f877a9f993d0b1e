-- Tells a client whose stdin a job inherits how much of it the job has read.
-- In:  job id, worker id, attempt, the number of bytes.
-- Out: nothing.
local Job = require 'job/record'

local job = Job.read(ARGV[1])
if not Job.is_owned(job, ARGV[2], ARGV[3]) then return end

ignore_memory_limit()
Job.save(job, {input_taken = ARGV[3] .. ' ' .. ARGV[4]})
call('PUBLISH', KEY.settled .. job.id, '')
