-- Brings the scheduler up to date with what RQ's tools have done.
local Aside = require 'scheduling/aside'
local Faults = require 'job/faults'
local Fields = require 'job/fields'
local Limits = require 'scheduling/limits'
local Load = require 'job/load'
local Order = require 'scheduling/order'
local Rq = require 'job/rq'
local Shares = require 'scheduling/shares'

local Catchup = {}

local PAGE = 200
local SHARES_KEPT_FOR = 86400000

local function visit(lane)
  -- Loading gives a timer to what plain RQ has scheduled.
  for _, id in ipairs(Rq.scheduled_ids(lane, now + 2000, PAGE)) do
    if call('ZSCORE', KEY.timers, id) == false and not Load.job(id) then Rq.unschedule(lane, id) end
  end
  if lane:find('@') or Order.place_of(lane) then Order.update(lane) end
  Rq.remove_lane_if_unused(lane)
end

-- A page of RQ's list can have more lanes than one round may visit.
local function visit_some()
  local cursor, visited = unpack(call('HMGET', KEY.upkeep, 'lanes_cursor', 'lanes_visited'))
  cursor = cursor or '0'
  local lanes, next_cursor = Rq.page_of_lanes(cursor)
  visited = (tonumber(visited) or 0) < #lanes and tonumber(visited) or 0
  for i = visited + 1, math.min(visited + PAGE, #lanes) do
    local problem = Faults.try(function() visit(lanes[i]) end)
    if problem then
      Fields.note_contained('lane', Fields.quote(lanes[i] .. ': ' .. problem, 200))
    end
  end
  visited = visited + PAGE
  if visited >= #lanes then cursor, visited = next_cursor, 0 end
  call('HSET', KEY.upkeep, 'lanes_cursor', cursor, 'lanes_visited', visited)
end

function Catchup.all(keep)
  visit_some()
  Aside.put_back_overdue()
  Limits.drop_silent_waiters()
  Shares.forget_idle(math.min(keep, SHARES_KEPT_FOR))
end

return Catchup
