-- Lists the fleet's limits, after setting or removing one.
-- In:  nothing; or a name, and the most jobs at once or '' to remove it.
-- Out: for each limit {its name, the most jobs, the jobs that hold it}.
local Lease = require 'workers/lease'
local Limits = require 'scheduling/limits'

local name, most = ARGV[1], ARGV[2]
Lease.reap()
ignore_memory_limit()
if most == '' then
  call('HDEL', KEY.limits, name)
  Limits.pass_on(name)
  call('DEL', KEY.waiters .. name)
elseif most then
  Limits.set(name, most)
end

local limits = {}
for each, units in pairs(read_hash(KEY.limits) or {}) do
  table.insert(limits, {each, tonumber(units) or 0, call('SCARD', KEY.holders .. each)})
end
return limits
