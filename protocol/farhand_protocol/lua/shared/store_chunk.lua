-- Adds a chunk to an upload.
-- In:  the upload's id, the chunk's digest, its compressed bytes, its kind, and '' or, once the
--      caller has made room, how many bytes running jobs have. The kind is 'collected', 'yielding'
--      for what must leave room for jobs, or ''.
-- Out: 'stored'; 'expired' if the archive has gone; 'crowded' to be sent again after making room;
--      or, which ends it, the limit in bytes that Farhand's data has reached.
local upload, digest, data = ARGV[1], ARGV[2], ARGV[3]
if call('EXISTS', KEY.archive .. Archives.of_upload(upload)) == 0
    or call('HEXISTS', KEY.chunks, digest) == 0 then
  return 'expired'
end
call('ZADD', KEY.uploads, 'XX', now + RULE.UPLOAD_EXPIRY, upload)
local size, live, budget, limit = Usage.total() + #data, tonumber(ARGV[5]), Usage.budget()
local most = ARGV[4] ~= '' and size - (live or 0) > RULE.FULL_FOR_COLLECTED * budget
  and (not live or ARGV[4] == 'yielding' or call('EXISTS', KEY.unfetched) == 1) and budget
  or size > RULE.FULL_FOR_FILES * limit and limit
if most and not live then return 'crowded' end
if most then
  Archives.end_upload(upload)
  return most
end
if call('SET', KEY.chunk .. digest, data, 'NX') then
  Usage.add(#data + Archives.CHUNK_OVERHEAD)
end
Usage.ask_for_room()
return 'stored'
