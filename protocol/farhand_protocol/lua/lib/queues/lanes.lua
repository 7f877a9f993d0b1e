-- A lane is one RQ queue, whose jobs the scheduler need not tell apart. A job's entry lane is
-- `default`, or `default@gpu=a100` if it asks for labels. A job that asks for more, or whose entry
-- lane has another owner's jobs, waits in a sub-lane such as `default@~lane=5f0c…`.

-- The job's user and its batch, on a line each.
function Lanes.owner_of(job)
  return (job.user or '') .. '\n'
    .. (job.batch or job.tags and job.tags:match('"batch": ?"(.-)"') or '')
end

local function last_owner(entry)
  local id = memo['owner ' .. entry] == nil and Rq.queued_ids(entry, '-1', '-1')[1]
  if not id then return memo['owner ' .. entry] end
  local last = redis.pcall('HMGET', KEY.job .. id, 'user', 'batch', 'tags')
  return Lanes.owner_of({user = last[1], batch = last[2], tags = last[3]})
end

local function choose(job)
  local entry, owner = Rq.entry_of(job), Lanes.owner_of(job)
  if not (job.needs or job.limits or job.workspace or job.priority or job.front or job.avoid)
      and (last_owner(entry) or owner) == owner then
    memo['owner ' .. entry] = owner
    return entry
  end
  local kind = table.concat({owner, job.needs or '', job.limits or '', job.workspace or '',
    job.priority or '', job.front or '', job.avoid or ''}, '\n')
  return entry .. (job.route and '+' or '@') .. '~lane=' .. redis.sha1hex(kind):sub(1, 16)
end

-- Adds the job's lane to `fields`, which the caller must save before `Lanes.push`.
function Lanes.assign(job, fields)
  fields.lane = choose(job)
  return fields
end

function Lanes.push(job, at_front)
  if Rq.push(job, at_front) == 1 then Rq.add_lane(job.lane) end
  Changes.note('lane', job.lane)
end

-- For a job that a claim has popped and cannot start. The scheduler looks at it again.
function Lanes.put_back(job)
  Job.save(job, Lanes.assign(job, {}))
  Lanes.push(job, true)
  Changes.contest()
end

function Lanes.remove(job)
  -- LREM walks the list, so it should start from the nearer end.
  local queued = KEY.state .. 'queued'
  Rq.unqueue(job, 2 * (call('ZRANK', queued, job.id) or 0) > call('ZCARD', queued))
  Changes.note('lane', job.lane or Rq.entry_of(job))
end
