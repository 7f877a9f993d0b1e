std = 'lua51'
max_line_length = 100
-- From Redis, from scripts.py and from lib/base.lua.
read_globals = {
  'redis', 'cjson', 'ARGV', 'KEY', 'RQ', 'RULE', 'FORMAT_VERSION',
  'call', 'clock', 'now', 'NOW', 'read_hash', 'write_hash', 'each_call', 'scripts',
}
-- Each module is a table that scripts.py declares.
globals = {
  'memo', 'Admission', 'Archives', 'Attempt', 'Changes', 'Checkpoints', 'Claim', 'Facts', 'Faults', 'Folder',
  'Gone', 'Inbox', 'Job', 'Lanes', 'Lease', 'Limits', 'Line', 'Load', 'Objects', 'Output', 'Queue',
  'Removal', 'Repair', 'Requests', 'Rq', 'Search', 'Seats', 'Setup', 'Submission', 'Turns', 'Usage',
  'Worker', 'Workspace',
}
files['**/lib/job/rq.lua'] = {read_globals = {'QUEUE_PREFIX'}}
files['**/lib/base.lua'] = {unused = false, ignore = {'241'}}
