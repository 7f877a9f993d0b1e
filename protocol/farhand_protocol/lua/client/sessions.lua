-- Reads sessions, after reaping expired leases.
-- In:  a key, or '' for a page of all; how many to skip; page size.
-- Out: each as JSON, or as '' if it has been closed.
local Lease = require 'workers/lease'

local FIELDS = {'dialect', 'command', 'home', 'job', 'turn', 'turns', 'agent_id', 'used_at',
  'spent', 'max_cost'}

Lease.reap()
local keys = ARGV[1] ~= '' and {ARGV[1]}
  or call('ZREVRANGE', KEY.sessions, ARGV[2], ARGV[2] + ARGV[3] - 1)
local found = {}
for n, key in ipairs(keys) do
  local session = {key = key, waiting = call('ZCARD', KEY.line .. key)}
  for i, value in ipairs(call('HMGET', KEY.session .. key, unpack(FIELDS))) do
    session[FIELDS[i]] = value or nil
  end
  if session.turn then
    local tool, question = unpack(call('HMGET', KEY.turn .. session.turn, 'tool', 'question'))
    session.tool, session.question = tool or nil, question or nil
  end
  found[n] = session.dialect and cjson.encode(session) or ''
end
return found
