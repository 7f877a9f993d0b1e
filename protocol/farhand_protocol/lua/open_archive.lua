-- Begins an upload.
-- In:  the archive's id, its chunks' digests joined together.
-- Out: the digests of the chunks that Redis lacks.
--#include archives

local id, digests = ARGV[1], ARGV[2]

call('ZADD', KEY.uploads, now + UPLOAD_PATIENCE, id)
local is_new = call('EXISTS', KEY.archive .. id) == 0
if is_new then
  call('HSET', KEY.archive .. id, 'chunks', digests, 'users', 0)
  call('INCRBY', KEY.usage, #digests)
  call('SET', KEY.format, FORMAT_VERSION, 'NX')
end
local missing = {}
for digest in digests:gmatch(DIGEST) do
  if is_new then call('HINCRBY', KEY.chunks, digest, 1) end
  if call('EXISTS', KEY.chunk .. digest) == 0 then missing[#missing + 1] = digest end
end
return missing
