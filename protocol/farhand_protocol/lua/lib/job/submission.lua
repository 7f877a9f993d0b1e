-- Checks the arguments of `submit`, which may come from a client in any language.
local Admission = require 'scheduling/admission'
local Batches = require 'job/batches'
local Demands = require 'job/demands'
local Fields = require 'job/fields'
local Flow = require 'scheduling/flow'

local Submission = {}

local MOST_PARENTS = 4000

local KINDS = {queue = 'text', command = 'text', name = 'text', route = 'text', tags = 'text',
  idempotency_key = 'text', fingerprint = 'text', scope = 'text', session = 'text',
  tree = 'text', upload = 'text', after = 'text', after_any = 'text', batch = 'text',
  user = 'text', cwd = 'text', resources = 'text', limits = 'text', priority = 'priority',
  workspace = 'text', slotless = 'flag', beside = 'text', sandbox = 'text',
  files_of = 'text', synced = 'text', disk = 'text', collects = 'flag',
  front = 'flag', stdin = 'flag', tty = 'flag', fresh = 'flag', reserved = 'flag',
  keep_context = 'flag',
  retries = 'whole', shard = 'whole', batch_limit = 'whole', memory = 'whole', gpus = 'whole',
  scope_lease = 'number', queue_timeout = 'number', cpus = 'number'}

local SET_BY_SCRIPTS = ' id owner worker adopted blocked kill hosts afresh setup starved files '
  .. 'collected reason message exit_code signal leftovers unconfirmed context_lost probe '
  .. 'activity truncated finished_at input_closed set_aside needs held avoid host workdir '
  .. 'cpu_seconds max_rss tries_setup gone fetched uncollected kept kept_on kept_as '

local function is_set_by_scripts(name)
  return Fields.KINDS[name] or SET_BY_SCRIPTS:find(' ' .. name .. ' ', 1, true)
end

-- Returns what is wrong. A flag that is off, and a null, are taken out of the record.
local function check_field(record, name, kind)
  local value = record[name]
  if value == cjson.null or kind == 'flag' and (not value or tonumber(value) == 0) then
    record[name] = nil
  elseif kind == 'flag' then
    if value ~= true and tonumber(value) ~= 1 then
      return Fields.wrong_value(name, value, '0 or 1')
    end
    record[name] = 1
  elseif type(name) ~= 'string' then
    return 'the record is not a JSON object'
  elseif type(value) ~= 'string' and type(value) ~= 'number' then
    return Fields.quote(name) .. ' must be a string or a number'
  elseif not kind then
    return is_set_by_scripts(name) and name .. ' is not for a client to set'
  elseif kind == 'priority' then
    if not Fields.is_of_kind(tostring(value), 'a priority') then
      return Fields.wrong_value(name, value, 'a priority')
    end
    record[name] = tonumber(value) ~= 0 and tonumber(value) or nil
  elseif kind == 'text' then
    record[name] = tostring(value)
    if Fields.KINDS[name] and not Fields.is_of_kind(record[name], Fields.KINDS[name]) then
      return Fields.wrong_value(name, value, Fields.KINDS[name])
    end
  elseif not Fields.is_number(value) or kind == 'whole' and value % 1 ~= 0 then
    return Fields.wrong_value(name, value, kind == 'whole' and 'a whole number' or 'a number')
  else
    record[name] = tonumber(value)
  end
end

-- Lua's JSON parser refuses the lone surrogates that stand for bytes that are not UTF-8.
local function is_command(json)
  return Fields.has_strings(json, 'number')
    or Fields.has_strings(json:gsub('\\u[dD]', '\\u0'), 'number')
end

local function check_parents(record)
  local parents, own_batch = Admission.parents_of(record), Batches.of(record)
  if #parents > MOST_PARENTS then
    return 'a job can wait for at most ' .. MOST_PARENTS .. ' others'
  end
  for _, parent in ipairs(parents) do
    if parent == own_batch then return 'it would wait for ever for its own ' .. parent end
    if Batches.is_batch(parent) and parent:find(':dependents$') then  -- That is a key of RQ's.
      return 'nothing can wait for a batch whose name ends in :dependents'
    end
  end
end

local function check_record(record)
  if not record then return 'the record is not a JSON object' end
  for name in pairs(record) do
    local problem = check_field(record, name, KINDS[name])
    if problem then return problem end
  end
  if not record.queue then return 'queue is missing' end
  if not record.queue:find('^[^%c%z,@]+$') then
    return Fields.wrong_value('queue', record.queue, 'the name of a queue')
  end
  if record.route == '' then record.route = nil end
  if record.route and (record.route ~= Flow.entry_of('@' .. record.route):sub(2)
      or not record.route:find('^[^%c%z,=]+=[^%c%z,]*$')) then
    return Fields.wrong_value('route', record.route, 'key=value labels joined by +')
  end
  if record.command and not is_command(record.command) then
    return Fields.wrong_value('command', record.command, 'a JSON array of strings')
  end
  if record.workspace and not (#record.workspace <= 128
      and record.workspace:find('^[%w_][%w_.-]*$')) then
    return Fields.wrong_value('workspace', record.workspace, 'the name of a workspace')
  end
  local has_place = record.workspace or record.beside or record.disk
  if record.slotless and not (has_place and record.queue_timeout) then
    return 'slotless needs queue_timeout, and workspace or beside or disk'
  end
  if record.beside and not record.slotless then return 'beside needs slotless' end
  if record.scope and not record.scope_lease then return 'scope needs scope_lease' end
  if record.batch_limit and not record.batch then return 'batch_limit needs batch' end
  if record.batch_limit == 0 then return 'batch_limit is 0, so no job could run' end
  if record.after or record.after_any then return check_parents(record) end
end

local function check_setup(setup, data, record)
  if not (setup and data) then return 'a turn needs its set-up as a JSON object, and its data' end
  if type(setup.dialect) ~= 'string' then return 'the set-up has no dialect' end
  for _, name in ipairs({'setup', 'command'}) do
    if setup[name] ~= nil and type(setup[name]) ~= 'string' then
      return "the set-up's " .. name .. ' is not a string'
    end
  end
  if data ~= '' and not (setup.command and is_command(setup.command)) then
    return "the set-up's command is not a JSON array of strings"
  end
  for _, name in ipairs({'idle_expiry', 'max_cost'}) do
    if setup[name] ~= nil and not Fields.is_number(setup[name]) then
      return Fields.wrong_value(name, setup[name], 'a number')
    end
  end
  local given = {idle_expiry = setup.idle_expiry, queue = record.queue, route = record.route}
  if setup.amends ~= nil and type(setup.amends) ~= 'table' then return 'amends is not an array' end
  for _, name in ipairs(setup.amends or {}) do
    if not given[name] then
      return 'amends names ' .. Fields.quote(name) .. ', which is not given'
    end
  end
end

-- Returns the arguments decoded, or nil and what is wrong.
function Submission.read(id, data, description, record, delay, hold, setup, process)
  if not hold then return nil, 'submit takes six arguments, or eight for a turn' end
  if not Fields.is_id(id) then
    return nil, Fields.wrong_value('the id', id, 'letters, digits, _ and -')
  end
  if not Fields.is_number(delay) then
    return nil, Fields.wrong_value('the delay', delay, 'a number')
  end
  local job = {id = id, data = data, description = description,
    record = Fields.decode_table(record), delay = math.ceil(delay),
    setup = setup and Fields.decode_table(setup), process = process}
  local problem = check_record(job.record)
    or job.record.session and check_setup(job.setup, process, job.record)
  if hold ~= '' and not problem then job.hold, problem = Fields.read_hold(hold) end
  if problem then return nil, problem end
  record, job.limits = job.record, {}
  if record.cpus or record.memory or record.gpus or record.resources or record.limits then
    job.limits, problem = Demands.read(record)
  end
  return job.limits and job, problem
end

return Submission
