-- Ends an attempt with the outcome that its worker saw.
-- In:  job id, worker id, attempt, the outcome as JSON, then a last batch (`Output.store_batch`).
-- Out: nothing. An attempt that is not this worker's, or has ended, is left alone.
local job = Load.job(ARGV[1])
if not Job.is_owned(job, ARGV[2], ARGV[3]) then return end

local SHORT_OUTPUT = 4096

-- All of the attempt's output, if this batch has it and none of it can be dropped.
local function short_output()
  local size = ARGV[6] + ARGV[7]
  if Output.written(job) > 0 or size > SHORT_OUTPUT then return nil end
  local streams = {stdout = '', stderr = ''}
  for i = 10, #ARGV, 5 do
    if ARGV[i + 1] == 'head' then
      local stream = cjson.decode(ARGV[i + 3]).stream
      streams[stream] = streams[stream] .. ARGV[i + 4]
    end
  end
  local output = streams.stdout .. streams.stderr
  return #output == size and output or nil
end

Faults.contain(job.id, function()
  local outcome = cjson.decode(ARGV[4])
  if outcome.reason == 'handed_back' then return Attempt.hand_back(job, outcome) end
  local output = short_output()
  if output ~= '' or #ARGV >= 10 then Output.store_batch(job, ARGV, 5) end
  if not output then Output.trim_to_limit(job) end

  Attempt.finish(job, outcome, output, true)
  -- Its report has all of the output, so its submitter's hold has nothing left to hold back.
  if job.brief_hold and output and job.finished_at and job.attempt == '1' then
    call('HDEL', KEY.holds .. job.id, job.brief_hold)
  end
end)
