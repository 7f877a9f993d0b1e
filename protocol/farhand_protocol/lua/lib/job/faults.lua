-- Keeps what goes wrong with one job from stopping a script that serves many.
local Attempt = require 'job/attempt'
local Fields = require 'job/fields'
local Job = require 'job/record'
local Limits = require 'scheduling/limits'
local Repair = require 'job/repair'
local Rq = require 'job/rq'

local Faults = {}

-- Errors that say something of Redis or of our rights, and so would hit every job alike.
local function is_about_the_server(message)
  for _, sign in ipairs({'OOM ', 'READONLY ', 'MISCONF ', 'NOREPLICAS ', 'NOPERM ', 'ACL ',
      'user executing the script', 'Unknown Redis command', 'Unknown command'}) do
    if message:find(sign, 1, true) then return true end
  end
  return false
end

-- Returns the error's message if `work` fails, else nil and its result.
function Faults.try(work)
  -- Unlike pcall, xpcall leaves an error as it is, so that it can be raised again with its code.
  local worked, result = xpcall(work, function(problem) return problem end)
  if worked then return nil, result end
  local message = type(result) == 'table' and result.err or tostring(result)
  if is_about_the_server(message) then error(result, 0) end
  return message
end

function Faults.fail_if_set_aside(job)
  if not (job.set_aside and Job.UNFINISHED[job.state]) then return end
  ignore_memory_limit()
  Limits.give_back_any(job.id)
  Attempt.finish(job, {state = 'failed', reason = 'bad_record', unconfirmed = job.owner and 1,
    message = 'its record cannot be used: ' .. job.set_aside})
end

local function drop_keys_of_the_wrong_type(id)
  for _, probe in ipairs({
    {'HEXISTS', KEY.job .. id, ''}, {'HEXISTS', KEY.holds .. id, ''},
    {'HEXISTS', KEY.requests .. id, ''}, {'HEXISTS', KEY.turn .. id, ''},
    {'LLEN', KEY.tail .. id}, {'LLEN', KEY.beats .. id},
    {'XRANGE', KEY.events .. id, '+', '-'}, {'XRANGE', KEY.input .. id, '+', '-'},
    Rq.type_checks(id),
  }) do
    if Faults.try(function() call(unpack(probe)) end) then call('DEL', probe[2]) end
  end
end

function Faults.give_up_on(id, problem)
  ignore_memory_limit()
  drop_keys_of_the_wrong_type(id)
  Faults.try(function()
    if call('EXISTS', KEY.job .. id) == 0 and not Rq.exists(id) then return end
    Repair.set_aside(Job.read(id) or {id = id},
      'a script failed on it with ' .. Fields.quote(problem, 200))
    Faults.fail_if_set_aside(Job.read(id))
  end)
end

-- Returns the result of `work`. If that fails, the job is set aside, and the result is nil.
function Faults.contain(id, work)
  local problem, result = Faults.try(work)
  if problem then Faults.give_up_on(id, problem) end
  return result
end

return Faults
