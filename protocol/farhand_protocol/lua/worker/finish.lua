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

-- Nothing is left to hold back, so a reader that has not asked to need not let go.
local function drop_holds()
  for id, hold in pairs(Output.stored_holds(job)) do
    if not hold.until_released then call('HDEL', KEY.holds .. job.id, id) end
  end
end

Faults.contain(job.id, function()
  local outcome = cjson.decode(ARGV[4])
  if outcome.reason == 'handed_back' then return Attempt.hand_back(job, outcome) end
  local output = short_output()
  if output ~= '' or #ARGV >= 10 then Output.store_batch(job, ARGV, 5) end
  if not output then Output.trim_to_limit(job) end

  local may_be_held = Attempt.finish(job, outcome, output, true)
  if may_be_held and output and tonumber(job.attempt) == 1 then drop_holds() end
end)
