-- Adds output and heartbeats to a running attempt.
-- In:  job id, worker id, attempt, 1 to squeeze, then a batch (see `Output.store_batch`).
--      Squeezing is for a full Redis: it goes past maxmemory, and keeps only what is still unread.
-- Out: nil if the attempt is not this worker's; else how many more bytes its readers have room
--      for, or -1 if nobody holds it.
local job, squeeze = Job.read(ARGV[1]), ARGV[4] == '1'
if not Job.is_owned(job, ARGV[2], ARGV[3]) then return nil end

local function append()
  Output.store_batch(job, ARGV, 5)
  local slowest, limit = Output.read_holds(job)
  Output.trim_earlier_attempts(job, slowest)
  Output.trim(job, squeeze and 0 or Output.tail_allowance(job), slowest)
  -- After trimming, or what this job is about to drop anyway could cost a fresh job its place.
  if Output.written(job) > RULE.SMALLEST_TAIL then Usage.ask_for_room() end
  Job.announce(job)
  if not slowest then return -1 end

  if squeeze or Output.is_tight() then limit = math.min(limit, slowest + RULE.SMALLEST_WINDOW) end
  local room = math.max(limit - Output.written(job), 0)
  if room == 0 and not job.starved then Job.save(job, {starved = 1}) end
  return room
end

return (Faults.contain(job.id, append))
