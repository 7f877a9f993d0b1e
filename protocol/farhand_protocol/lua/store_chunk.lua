-- Adds a chunk to an upload.
-- In:  the archive's id, the chunk's digest, its compressed bytes.
-- Out: 'stored'; 'expired' if the upload is over; or, which ends it, the limit in bytes that
--      Farhand's data has reached.
--#include evict

local id, digest, data = ARGV[1], ARGV[2], ARGV[3]

if call('EXISTS', KEY.archive .. id) == 0 then return 'expired' end
call('ZADD', KEY.uploads, now + UPLOAD_PATIENCE, id)
make_room(200)
-- Less than a submit may take, so that files cannot shut other jobs out.
local most = passed_limit(1.05, #data)
if most then
  end_upload(id)
  return tonumber(most)
end
if call('SET', KEY.chunk .. digest, data, 'NX') then
  call('INCRBY', KEY.usage, #data + CHUNK_OVERHEAD)
end
return 'stored'
