-- Catches up with what RQ's tools have done, and with readers that have vanished.
-- In:  the last job id of the previous sweep, then lanes.
-- Out: the last job id of this sweep or '' to begin again, then those that wait for parents.

local PAGE = 100

local function visit_lane(lane)
  -- Loading gives a timer to what plain RQ has scheduled.
  for _, id in ipairs(Rq.scheduled_ids(lane, now + 2000, PAGE)) do
    if not (call('ZSCORE', KEY.timers, id) or Load.job(id)) then Rq.unschedule(lane, id) end
  end
  if Rq.count_queued(lane) == 0 then return Rq.remove_lane_if_unused(lane) end
  Changes.note('lane', lane)
  Changes.wake_scheduler()
end

for i = 2, #ARGV do
  local problem = Faults.try(visit_lane, ARGV[i])
  if problem then Repair.note_contained('lane', Repair.quote(ARGV[i] .. ': ' .. problem, 200)) end
end

local ids = call('ZRANGEBYLEX', KEY.ids, '(' .. ARGV[1], '+', 'LIMIT', 0, PAGE)
local reply = {ids[PAGE] or ''}
for _, id in ipairs(ids) do
  local job = Load.job(id)
  if not job then
    call('ZREM', KEY.ids, id)
    call('ZREM', KEY.timers, id)
  elseif job.blocked == 'parents' then
    reply[#reply + 1] = id
  elseif not job.owner and call('EXISTS', KEY.holds .. id) == 1 and not Job.has_followers(job) then
    Faults.contain(id, Output.read_holds, job)  -- That drops the holds of readers that vanished.
    Faults.contain(id, Output.trim_to_limit, job)
  end
end
return reply
