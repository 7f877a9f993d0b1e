-- Keeps Farhand's data within its limits, and clears up after RQ's tools and dead scopes.
-- In:  how long ended jobs are kept in ms, the most bytes for all jobs; each '' if not given.
-- Out: 1 to be called again.
local Admission = require 'scheduling/admission'
local Archives = require 'storage/archives'
local Budget = require 'storage/budget'
local Catchup = require 'scheduling/catchup'
local Faults = require 'job/faults'
local Folder = require 'sessions/folder'
local Gone = require 'job/gone'
local Job = require 'job/record'
local Lease = require 'workers/lease'
local Load = require 'job/load'
local Output = require 'storage/output'
local Scopes = require 'job/scopes'
local Usage = require 'storage/usage'

local PAGE = 200

ignore_memory_limit()

-- A worker that was started without the setting must not delete what the others were told to keep.
local function setting(name, given, default)
  local stored = call('HGET', KEY.upkeep, name)
  if given ~= '' and given ~= stored then call('HSET', KEY.upkeep, name, given) end
  return tonumber(given) or math.max(tonumber(stored) or 0, default)
end
local keep = setting('given_keep', ARGV[1], 7 * 86400000)
local most = setting('given_most', ARGV[2], Usage.DEFAULT_LIMIT)

local function find_budget()
  local info = redis.pcall('INFO', 'memory')
  local maxmemory = type(info) == 'string' and tonumber(info:match('\nmaxmemory:(%d+)')) or 0
  if maxmemory == 0 then return most end
  local empty_server = tonumber(info:match('used_memory_startup:(%d+)') or 0)
  return math.min(most, math.floor(0.8 * math.max(maxmemory - empty_server, 0)))
end

-- Visits every job in turn, for those that RQ deleted and those whose reader has vanished.
local function sweep(after)
  local ids = call('ZRANGEBYLEX', KEY.ids, '(' .. after, '+', 'LIMIT', 0, PAGE)
  for _, id in ipairs(ids) do
    local job = Load.job(id)
    if not job then
      for _, index in ipairs({KEY.ids, KEY.timers}) do call('ZREM', index, id) end
    elseif not job.owner and call('EXISTS', KEY.holds .. id) == 1
        and not Job.has_followers(job) then
      Faults.contain(id, function()
        Output.read_holds(job)
        Output.trim_to_limit(job)
      end)
    end
  end
  return #ids == PAGE and ids[PAGE] or ''
end

if Lease.reap_more() or Scopes.expire_one() then return 1 end
local budget = find_budget()
-- One sweep a second serves the whole fleet.
local swept_at, swept_to = unpack(call('HMGET', KEY.upkeep, 'swept_at', 'swept_to'))
if math.abs(now - (swept_at or 0)) >= 900 then
  call('HSET', KEY.upkeep, 'swept_at', now, 'swept_to', sweep(swept_to or ''),
    'budget', budget, 'most', most, 'keep', keep)
  for _, id in ipairs(call('ZRANGEBYSCORE', KEY.uploads, 0, now, 'LIMIT', 0, PAGE)) do
    Archives.end_upload(id)
  end
  for _, key in ipairs(call('ZRANGEBYSCORE', KEY.sessions, 0, now - keep, 'LIMIT', 0, PAGE)) do
    Folder.discard(key)
    call('DEL', KEY.session .. key)
    call('ZREM', KEY.sessions, key)
  end
  Catchup.all(keep)
  Admission.review_batches()
end
local has_evicted = Budget.evict_some(keep, budget)
return (Gone.forget_some(keep, budget) or has_evicted) and 1 or 0
