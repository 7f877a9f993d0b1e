-- Jobs that the scheduler need not tell apart are one flow, and wait in one lane. They have the
-- same priority, user, batch and shape. A shape is all that decides which worker may take a job.

local Flow = {}

Flow.FIELDS = {'priority', 'front', 'user', 'batch', 'tags', 'needs', 'limits', 'avoid',
  'workspace', 'sequence'}

-- The lane of all jobs with these labels, of which `lane` may be a sub-lane: see lanes.lua.
function Flow.entry_of(lane)
  return lane:find('@', 1, true) and lane:match('^(.*)[@+]~lane=%d+$') or lane
end

local function one_line(text)
  return text and text:gsub('%c', '?') or ''
end

-- The user, and the batch or ''.
function Flow.owner_of(job)
  return one_line(job.user), one_line(job.batch or job.tags and job.tags:match('"batch": ?"(.-)"'))
end

-- A lower level goes first.
function Flow.level_of(job)
  return 0 - 2 * (tonumber(job.priority) or 0) - (job.front and 1 or 0)
end

-- As text, with a line each for its level, user and batch, and then its shape.
function Flow.of(job, entry)
  local user, batch = Flow.owner_of(job)
  return table.concat({Flow.level_of(job), user, batch,
    entry, one_line(job.needs), one_line(job.limits), one_line(job.avoid),
    one_line(job.workspace)}, '\n')
end

-- The flow and the sequence number of a job that need not have a record.
function Flow.read(id, lane)
  local values, job = redis.pcall('HMGET', KEY.job .. id, unpack(Flow.FIELDS)), {}
  for i, name in ipairs(Flow.FIELDS) do job[name] = values[i] end
  local entry = Flow.entry_of(lane)
  -- `rq requeue` puts any job in its entry lane, where these must not hold up the jobs behind it.
  -- The claim that takes it from there moves it to a sub-lane.
  if entry == lane then job.needs, job.limits, job.workspace = nil, nil, nil end
  return Flow.of(job, entry), tonumber(job.sequence) or tonumber(call('GET', KEY.sequence)) or 0
end

function Flow.parse_shape(text)
  local entry, needs, limits, avoid, workspace =
    text:match('^([^\n]*)\n([^\n]*)\n([^\n]*)\n([^\n]*)\n(.*)$')
  local queue, route = entry:match('^([^@]*)@?(.*)$')
  return {text = text, entry = entry, queue = queue, route = route, needs = needs, limits = limits,
    avoid = avoid, workspace = workspace}
end

-- A place is a lane with the flow of its first job, taken apart.
function Flow.place(lane, flow)
  local level, user, batch, shape = flow:match('^([^\n]*)\n([^\n]*)\n([^\n]*)\n(.*)$')
  return {lane = lane, flow = flow, level = tonumber(level), user = user, batch = batch,
    shape = Flow.parse_shape(shape)}
end

return Flow
