-- Checks the resources and limits that a submitted record asks for, and puts them as the scheduler
-- wants them: `needs` as in amounts.lua, and `limits` as names joined by commas.
local Amounts = require 'scheduling/amounts'
local Fields = require 'job/fields'

local Demands = {}

local function is_name(name)
  return type(name) == 'string' and #name <= 64 and name:find('^[%w_][%w_.-]*$')
end

local function read_counts(record, field, may_be_null)
  local counts = Fields.decode_table(record[field] or '{}')
  for name, count in pairs(counts or {}) do
    local is_count = type(count) == 'number' and Fields.is_number(count) and count % 1 == 0
    if not (is_name(name) and (is_count or may_be_null and count == cjson.null)) then
      counts = nil
    end
  end
  return counts, Fields.wrong_value(field, record[field], 'a JSON object of names and counts')
end

-- Returns the limits with the number that each is set to, or nil and what is wrong.
function Demands.read(record)
  local needs, problem = read_counts(record, 'resources')
  if not needs then return nil, problem end
  local limits, limits_problem = read_counts(record, 'limits', true)
  if not limits then return nil, limits_problem end
  needs.cpus = record.cpus and math.ceil(record.cpus * 1000 - 1e-6)
  needs.memory, needs.gpus = record.memory, record.gpus
  local names = {}
  for name in pairs(limits) do names[#names + 1] = name end
  table.sort(names)
  record.cpus, record.memory, record.gpus, record.resources = nil, nil, nil, nil
  record.limits = #names > 0 and table.concat(names, ',') or nil
  record.needs = Amounts.format(needs)
  if record.needs == '' then record.needs = nil end
  return limits
end

return Demands
