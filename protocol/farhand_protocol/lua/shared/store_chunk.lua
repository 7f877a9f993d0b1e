-- Adds a chunk to an upload.
-- In:  the upload's id, the chunk's digest, its compressed bytes, and 1 for collected files.
-- Out: 'stored'; 'expired' if the archive has gone; or, which ends it, the limit in bytes that
--      Farhand's data has reached.
local Archives = require 'storage/archives'
local Budget = require 'storage/budget'
local Usage = require 'storage/usage'

-- Less than a submit may take, so that files cannot shut other jobs out.
local SHARE, SHARE_OF_COLLECTED = 1.05, 0.97

local upload, digest, data = ARGV[1], ARGV[2], ARGV[3]

if call('EXISTS', KEY.archive .. Archives.of_upload(upload)) == 0
    or call('HEXISTS', KEY.chunks, digest) == 0 then
  return 'expired'
end
call('ZADD', KEY.uploads, 'XX', now + Archives.UPLOAD_EXPIRY, upload)
Budget.make_room(200, Budget.passed_limit(SHARE, #data))
local most = ARGV[4] == '1' and Budget.refuses_files(SHARE_OF_COLLECTED, #data)
  or Budget.passed_limit(SHARE, #data)
if most then
  Archives.end_upload(upload)
  return tonumber(most)
end
if call('SET', KEY.chunk .. digest, data, 'NX') then
  Usage.add(#data + Archives.CHUNK_OVERHEAD)
end
return 'stored'
