-- A whole batch as one parent, whose id is its tag: `batch=NAME`. How it stands is derived from the
-- indexes each time. To RQ's tools it is a job that never ends, so they let no dependant pass.
local Job = require 'job/record'
local Rq = require 'job/rq'
local Search = require 'job/search'

local Batches = {}

function Batches.is_batch(parent)
  return tostring(parent):sub(1, 6) == 'batch='
end

function Batches.of(job)
  local name = job.tags and job.tags:find('"batch"', 1, true) and cjson.decode(job.tags).batch
  return name and 'batch=' .. name or nil
end

function Batches.exists(batch)
  return call('EXISTS', KEY.tag .. batch, KEY.queueing .. batch, KEY.gone_with .. batch) > 0
end

function Batches.has_dependants(batch)
  return call('EXISTS', Rq.dependents_key(batch)) == 1
end

-- Call it before a job begins to wait for the batch.
function Batches.await(batch)
  Rq.create_stand_in(batch)
  call('ZADD', KEY.awaited, 0, batch)
  call('HDEL', KEY.progress .. batch, 'failed')  -- That failure may have been retried since.
end

function Batches.forget(batch)
  Rq.delete_stand_in(batch)
  call('DEL', KEY.progress .. batch)
  call('ZREM', KEY.awaited, batch)
end

function Batches.is_unfinished(batch)
  -- The job that was found last time spares nearly every search.
  local known = call('HGET', KEY.progress .. batch, 'unfinished')
  if known and Job.UNFINISHED[call('HGET', KEY.job .. known, 'state')] then return true end
  local id = Search.unfinished({KEY.tag .. batch})
  if id then
    ignore_memory_limit()
    call('HSET', KEY.progress .. batch, 'unfinished', id)
  end
  return id ~= nil or call('EXISTS', KEY.queueing .. batch) == 1
end

-- Why it cannot count as a success, if so.
function Batches.failure(batch)
  if not Batches.exists(batch) then return 'was removed' end
  if call('EXISTS', KEY.queueing .. batch) == 1 then return nil end  -- `--resume` may replace it.
  local id = Search.unsuccessful({KEY.tag .. batch})
    or call('ZRANGE', KEY.gone_failed .. batch, 0, 0)[1]
  return id and 'has job ' .. id .. ' that did not succeed'
end

-- Whether a job of it has failed since this was last asked, when none had.
function Batches.has_begun_to_fail(batch)
  if Batches.failure(batch) then return call('HSETNX', KEY.progress .. batch, 'failed', 1) == 1 end
  call('HDEL', KEY.progress .. batch, 'failed')
  return false
end

return Batches
