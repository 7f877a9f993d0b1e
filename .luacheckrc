std = 'lua51'
max_line_length = 100
-- From Redis, from scripts.py and from lib/base.lua.
read_globals = {
  'redis', 'cjson', 'ARGV', 'KEY', 'FORMAT_VERSION',
  'call', 'call_later', 'recall',
  'clock', 'now', 'ignore_memory_limit', 'read_hash', 'write_hash',
}
files['**/lib/job/rq.lua'] = {read_globals = {'RQ', 'QUEUE_PREFIX'}}
files['**/migration/*.lua'] = {read_globals = {'RQ', 'QUEUE_PREFIX'}}
files['**/lib/bundle.lua'] = {read_globals = {'SCRIPTS', 'send_all_held'}}
files['**/lib/shared_calls.lua'] = {globals = {'call', 'call_later', 'recall'}, unused = false}
files['**/lib/base.lua'] = {unused = false, ignore = {'241'}}
