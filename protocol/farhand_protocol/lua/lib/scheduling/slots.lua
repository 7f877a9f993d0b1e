-- Fills a worker's free slots: from its queues in their order, and in each as pick.lua chooses.
local Admission = require 'scheduling/admission'
local Amounts = require 'scheduling/amounts'
local Aside = require 'scheduling/aside'
local Faults = require 'job/faults'
local Inbox = require 'workers/inbox'
local Lanes = require 'scheduling/lanes'
local Load = require 'job/load'
local Order = require 'scheduling/order'
local Parking = require 'scheduling/parking'
local Pick = require 'scheduling/pick'
local Queue = require 'scheduling/queue'
local Room = require 'scheduling/room'
local Rq = require 'job/rq'
local Rules = require 'scheduling/rules'
local Slotless = require 'scheduling/slotless'
local Worker = require 'workers/record'

local Slots = {}

local MOST_JOBS, MOST_POPS = 64, 250

local function next_in(worker, queue)
  local has_tree = recall('EXISTS', KEY.order .. queue) == 1
  if has_tree and not worker.has_updated[queue] then
    worker.has_updated[queue] = true
    has_tree = not Order.update_plain(queue)
  end
  if has_tree then return Pick.lane(worker, queue) end
  return Rq.count_queued(queue) > 0
    and {lane = queue, shape = {entry = queue, needs = '', limits = '', avoid = '', workspace = ''}}
end

-- RQ's tools queue routed jobs without filing their lanes.
local function file_routed_lanes(entries)
  local has_filed = false
  for _, lane in ipairs(entries) do
    if lane:find('@') and Rq.count_queued(lane) > 0 and not Order.place_of(lane) then
      has_filed = Order.update(lane) or has_filed
    end
  end
  return has_filed
end

local function next_place(worker, entries)
  worker.too_big = nil
  for _, queue in ipairs(Worker.queues(worker)) do
    local place = next_in(worker, queue)
    if place or worker.again then return place end
  end
  return file_routed_lanes(entries) and next_place(worker, {})
end

-- Whether a worker that serves its entry lane may still be unable to take it.
local function is_choosy(shape)
  return shape.needs ~= '' or shape.limits ~= '' or shape.avoid ~= '' or shape.workspace ~= ''
end

local function count_idle(lane)
  return recall('ZCARD', KEY.idle .. lane)
end

-- Leaves the other idle workers their part of a burst, if any of them could take it.
local function share_of(place)
  if is_choosy(place.shape) then return math.huge end
  return math.ceil(Rq.count_queued(place.lane) / (1 + count_idle(place.shape.entry)))
end

-- Returns the lane's first job if it may start.
local function pop(worker, place)
  local id = Rq.pop(place.lane)
  if place.flow then Order.update(place.lane, place) end
  if place.shape.needs ~= '' then Room.reset(worker, place.lane) end
  local job = id and Load.job(id)
  if not (job and job.state == 'queued') then return nil end
  return Faults.contain(id, function()
    if job.route then Lanes.move_to_entry(job) end
    -- The lane was chosen by a job that has since left it.
    if (job.needs or '') ~= place.shape.needs or (job.limits or '') ~= place.shape.limits
        or (job.workspace or '') ~= place.shape.workspace then
      return Queue.add(job, true)
    end
    return Rules.allow_job(job) and job
  end)
end

-- A poke that came for a job which this worker has left goes on to another.
local function wake_others(worker, entries, places, has_slots)
  if worker.too_big then table.insert(places, worker.too_big) end
  for _, place in ipairs(places) do
    local shape = place.shape
    if is_choosy(shape) then
      if Rq.count_queued(place.lane) > 0 then Queue.wake_for(shape, worker.id) end
    elseif count_idle(shape.entry) > 0 and Rq.count_queued(place.lane) > 0 then
      Inbox.poke(shape.entry)
    end
  end
  for _, lane in ipairs(#places == 0 and not has_slots and entries or {}) do
    if Rq.count_queued(lane) + call('EXISTS', KEY.order .. lane) > 0 then Inbox.poke(lane) end
  end
end

-- Calls `start` with each job that waits for this worker and needs no slot.
function Slots.take_slotless(worker, start)
  for _, id in ipairs(call('LPOP', Slotless.list_of(worker), MOST_JOBS) or {}) do
    local job = Load.job(id)
    if job and job.blocked == 'workspace' then
      Faults.contain(id, function()
        Admission.unblock(job)
        start(job)
      end)
    end
  end
end

-- Calls `start` with each job that the worker gets. Sets `worker.again` if there is more to do.
function Slots.fill(worker, free, start)
  local entries, shares, places, started = cjson.decode(worker.lanes), {}, {}, 0
  for _, lane in ipairs(entries) do
    if count_idle(lane) > 0 then call('ZREM', KEY.idle .. lane, worker.id) end
  end
  worker.has_updated, worker.again = {}, worker.reviewed ~= 'all' and not Parking.review(worker)
  if worker.aside and free > 0 then Aside.put_back_for(worker) end
  for pops = 1, MOST_POPS do
    local place = free > 0 and not worker.again and next_place(worker, entries)
    if not place or shares[place.lane] == 0 then break end
    if not shares[place.lane] then
      shares[place.lane], places[#places + 1] = share_of(place), place
    end
    local job = pop(worker, place)
    if job and Faults.contain(job.id, function() return start(job) end) then
      shares[place.lane], free, started = shares[place.lane] - 1, free - 1, started + 1
    end
    worker.again = free > 0 and (started == MOST_JOBS or pops == MOST_POPS)
  end
  if worker.spare then
    call('HSET', KEY.worker .. worker.id, 'free', Amounts.format(worker.spare))
  end
  for _, lane in ipairs(free > 0 and entries or {}) do
    call('ZADD', KEY.idle .. lane, free, worker.id)
  end
  wake_others(worker, entries, places, free > 0)
end

return Slots
