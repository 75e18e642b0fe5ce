BEGIN TRANSACTION;
CREATE TABLE claims (
    wave TEXT NOT NULL,
    item_key TEXT NOT NULL,
    holder BIGINT,
    -- The machine of its holder, or of its last.
    machine TEXT NOT NULL,
    standing TEXT NOT NULL,
    -- The wave's when it last changed, and the member that changed it, or else 0.
    version BIGINT NOT NULL,
    writer BIGINT NOT NULL,
    PRIMARY KEY (wave, item_key)
);
INSERT INTO "claims" VALUES('remote/wave','2d7eb4f7ea5f05fd',1,'recorder:repo','{}',2,1);
INSERT INTO "claims" VALUES('remote/wave','e413f50e006b212a',NULL,'recorder:repo','{"attempts":1,"budget_stops":0,"parked":null,"failure":null,"sent_back":false,"clashed":false,"rivals":[],"built":null,"summary":"done","has_asides":false,"tokens":110,"landed":{"commit":"a6ddca81060a7b64fe25848cbdad91e508834284","unchanged":false,"verify":"passed","verdict":"approved","ticked":true,"sensitive":false,"wording":"1ede68613c234d51"},"cleared":null,"author":{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"cheap","subscription":false},"verdicts":[{"verdict":"approved","reason":"fine","judge":{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"frontier","subscription":false},"shares_authors_vendor":true}],"counsel":{"may_appeal":false,"is_ruled":false,"guidance":null,"parts":[],"parts_built":0,"was_repaired":false,"wants_brief":false,"brief":null},"messages":[],"unheard":null,"stopped_in":null,"candidates":0,"votes":[],"lost_for":null}',5,1);
INSERT INTO "claims" VALUES('remote/wave','a22c2526978302de',NULL,'recorder:repo','{"attempts":3,"budget_stops":0,"parked":"3 attempts failed; in the last, verify (`test ! -e broken`) failed\n(exit status 1)","failure":{"summary":"verify (`test ! -e broken`) failed","evidence":"(exit status 1)"},"sent_back":false,"clashed":false,"rivals":[],"built":null,"summary":"done","has_asides":false,"tokens":600,"landed":null,"cleared":null,"author":{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"cheap","subscription":false},"verdicts":[],"counsel":{"may_appeal":true,"is_ruled":false,"guidance":null,"parts":[],"parts_built":0,"was_repaired":false,"wants_brief":false,"brief":null},"messages":[],"unheard":null,"stopped_in":null,"candidates":0,"votes":[],"lost_for":null}',11,1);
INSERT INTO "claims" VALUES('remote/wave','9000b367a6e9e8ac',NULL,'recorder:repo','{"attempts":0,"budget_stops":0,"parked":null,"failure":null,"sent_back":false,"clashed":false,"rivals":[],"built":null,"summary":null,"has_asides":false,"tokens":0,"landed":null,"cleared":null,"author":null,"verdicts":[],"counsel":{"may_appeal":false,"is_ruled":false,"guidance":null,"parts":[],"parts_built":0,"was_repaired":false,"wants_brief":false,"brief":null},"messages":["Use tabs, not spaces"],"unheard":"next_job","stopped_in":null,"candidates":0,"votes":[],"lost_for":null}',13,1);
CREATE TABLE facts (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    at BIGINT NOT NULL,
    PRIMARY KEY (kind, name)
);
CREATE TABLE items (
    wave TEXT NOT NULL,
    item_key TEXT NOT NULL,
    standing TEXT NOT NULL DEFAULT '{}',
    holder TEXT,
    -- Set when it lands or is parked, with what it cost.
    finished_at BIGINT,
    tokens BIGINT,
    PRIMARY KEY (wave, item_key)
);
CREATE TABLE jobs (
    id BIGINT PRIMARY KEY,
    wave TEXT NOT NULL,
    item_key TEXT NOT NULL,
    item TEXT NOT NULL,
    step TEXT NOT NULL,
    pick TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    ended_at BIGINT,
    -- What the budget counted. It is NULL if no agent ran.
    tokens BIGINT,
    -- For a build, once that is known: 1 if its work was accepted, and 0 if it failed.
    accepted BIGINT,
    judged_at BIGINT,
    -- The run that started it, and the last that adopted it or else the same.
    first_run BIGINT NOT NULL,
    run BIGINT NOT NULL,
    title TEXT NOT NULL,
    attempt BIGINT NOT NULL,
    launch TEXT,
    -- What its vendor said that it used, in tokens and in millionths of a dollar.
    reported BIGINT,
    cost BIGINT
);
INSERT INTO "jobs" VALUES(1000001,'remote/wave','2d7eb4f7ea5f05fd','RUNNING-1','build','{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"cheap","subscription":false}',1799408380316,NULL,NULL,NULL,NULL,1,1,'Write RUNNING-1.txt',1,'{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-RUNNING-1","folder":"@WORKSPACE@/logs/20270108-113940.150/002-RUNNING-1-build","pid":26034,"start":"a920d6b45b6b9debadbb08dbbeb0bbe0a1083958","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/1/tree","writes_debug_log":false}',NULL,NULL);
INSERT INTO "jobs" VALUES(1000002,'remote/wave','e413f50e006b212a','LANDED-1','build','{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"cheap","subscription":false}',1799408380316,1799408380389,100,1,1799408380550,1,1,'Write LANDED-1.txt',1,'{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-LANDED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/003-LANDED-1-build","pid":26033,"start":"a920d6b45b6b9debadbb08dbbeb0bbe0a1083958","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}',100,NULL);
INSERT INTO "jobs" VALUES(1000003,'remote/wave','e413f50e006b212a','LANDED-1','review','{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"frontier","subscription":false}',1799408380437,1799408380490,10,NULL,NULL,1,1,'Write LANDED-1.txt',1,'{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":null,"folder":"@WORKSPACE@/logs/20270108-113940.150/005-LANDED-1-review","pid":26052,"start":"a6ddca81060a7b64fe25848cbdad91e508834284","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}',10,NULL);
INSERT INTO "jobs" VALUES(1000004,'remote/wave','a22c2526978302de','PARKED-1','build','{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"cheap","subscription":false}',1799408380497,1799408380581,200,0,1799408380652,1,1,'Write PARKED-1.txt',1,'{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-PARKED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/006-PARKED-1-build","pid":26066,"start":"a920d6b45b6b9debadbb08dbbeb0bbe0a1083958","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}',200,NULL);
INSERT INTO "jobs" VALUES(1000005,'remote/wave','a22c2526978302de','PARKED-1','build','{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"cheap","subscription":false}',1799408380659,1799408380730,200,0,1799408380801,1,1,'Write PARKED-1.txt',2,'{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-PARKED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/008-PARKED-1-build","pid":26091,"start":"f1d21837d67b1dc9948aaedee310380992b5b397","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}',200,NULL);
INSERT INTO "jobs" VALUES(1000006,'remote/wave','a22c2526978302de','PARKED-1','build','{"provider":"working","account":null,"fingerprint":null,"model":null,"vendor":"anthropic","tier":"cheap","subscription":false}',1799408380807,1799408380871,200,0,1799408380940,1,1,'Write PARKED-1.txt',3,'{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-PARKED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/010-PARKED-1-build","pid":26110,"start":"e337af41e1e5f2e4f5adf6563f73693c751e697f","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}',200,NULL);
CREATE TABLE journal (
    run BIGINT NOT NULL,
    place BIGINT NOT NULL,
    at BIGINT NOT NULL,
    kind TEXT NOT NULL,
    -- The id of the item that it is about, in lower case.
    item TEXT,
    entry TEXT NOT NULL,
    PRIMARY KEY (run, place)
);
INSERT INTO "journal" VALUES(1,1,1799408380272,'notice',NULL,'{"event":"notice","text":"building on main, to land on gbfleet/wave, from BACKLOG.md"}');
INSERT INTO "journal" VALUES(1,2,1799408380272,'notice',NULL,'{"event":"notice","text":"the fleet is that of @ROOT@/home/.config/gbfleet/fleet.toml"}');
INSERT INTO "journal" VALUES(1,3,1799408380272,'notice',NULL,'{"event":"notice","text":"the worker is working: it does not say which credential pays"}');
INSERT INTO "journal" VALUES(1,4,1799408380272,'notice',NULL,'{"event":"notice","text":"sharing remote/wave as recorder:repo, beside 0 other supervisors"}');
INSERT INTO "journal" VALUES(1,5,1799408380272,'notice',NULL,'{"event":"notice","text":"branches are pushed to origin, with no pull request: the remote is not a repo on a forge; a URL such as https://github.com/OWNER/REPO would give pull requests"}');
INSERT INTO "journal" VALUES(1,6,1799408380272,'notice','verify','{"event":"notice","text":"verify: test ! -e broken"}');
INSERT INTO "journal" VALUES(1,7,1799408380272,'notice',NULL,'{"event":"notice","text":"slots and logs are in @WORKSPACE@"}');
INSERT INTO "journal" VALUES(1,8,1799408380272,'wave_started',NULL,'{"budget":50000000,"event":"wave_started","open":4,"workers":2}');
INSERT INTO "journal" VALUES(1,9,1799408380272,'notice',NULL,'{"event":"notice","text":"budget 50M tokens, with a hard stop at 100M; an item is expected to take 1M"}');
INSERT INTO "journal" VALUES(1,10,1799408380272,'checking_base',NULL,'{"event":"checking_base"}');
INSERT INTO "journal" VALUES(1,11,1799408380275,'waiting',NULL,'{"event":"waiting","rule":"workers"}');
INSERT INTO "journal" VALUES(1,12,1799408380316,'job_started','running-1','{"adopted":false,"attempt":1,"event":"job_started","item":"RUNNING-1","job":1000001,"key":"2d7eb4f7ea5f05fd","pick":{"account":null,"fingerprint":null,"model":null,"provider":"working","subscription":false,"tier":"cheap","vendor":"anthropic"},"step":"build","title":"Write RUNNING-1.txt"}');
INSERT INTO "journal" VALUES(1,13,1799408380316,'job_started','landed-1','{"adopted":false,"attempt":1,"event":"job_started","item":"LANDED-1","job":1000002,"key":"e413f50e006b212a","pick":{"account":null,"fingerprint":null,"model":null,"provider":"working","subscription":false,"tier":"cheap","vendor":"anthropic"},"step":"build","title":"Write LANDED-1.txt"}');
INSERT INTO "journal" VALUES(1,14,1799408380347,'launched',NULL,'{"event":"launched","job":1000001,"launch":{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-RUNNING-1","folder":"@WORKSPACE@/logs/20270108-113940.150/002-RUNNING-1-build","pid":26034,"start":"a920d6b45b6b9debadbb08dbbeb0bbe0a1083958","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/1/tree","writes_debug_log":false}}');
INSERT INTO "journal" VALUES(1,15,1799408380353,'launched',NULL,'{"event":"launched","job":1000002,"launch":{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-LANDED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/003-LANDED-1-build","pid":26033,"start":"a920d6b45b6b9debadbb08dbbeb0bbe0a1083958","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}}');
INSERT INTO "journal" VALUES(1,16,1799408380389,'job_ended','landed-1','{"branch":"gb/wave-LANDED-1","charged":100,"event":"job_ended","exit":{"cost_usd":null,"outcome":{"answered":"done"},"refused_commands":[],"status":0,"turns":null,"usage":{"tokens_cached":0,"tokens_in":100,"tokens_out":0},"warning":null},"item":"LANDED-1","job":1000002}');
INSERT INTO "journal" VALUES(1,17,1799408380403,'verifying','landed-1','{"event":"verifying","item":"LANDED-1"}');
INSERT INTO "journal" VALUES(1,18,1799408380437,'verified','landed-1','{"event":"verified","item":"LANDED-1"}');
INSERT INTO "journal" VALUES(1,19,1799408380437,'job_started','landed-1','{"adopted":false,"attempt":1,"event":"job_started","item":"LANDED-1","job":1000003,"key":"e413f50e006b212a","pick":{"account":null,"fingerprint":null,"model":null,"provider":"working","subscription":false,"tier":"frontier","vendor":"anthropic"},"step":"review","title":"Write LANDED-1.txt"}');
INSERT INTO "journal" VALUES(1,20,1799408380472,'launched',NULL,'{"event":"launched","job":1000003,"launch":{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":null,"folder":"@WORKSPACE@/logs/20270108-113940.150/005-LANDED-1-review","pid":26052,"start":"a6ddca81060a7b64fe25848cbdad91e508834284","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}}');
INSERT INTO "journal" VALUES(1,21,1799408380490,'job_ended','landed-1','{"branch":"gb/wave-LANDED-1","charged":10,"event":"job_ended","exit":{"cost_usd":null,"outcome":{"answered":"{\"verdict\": \"approve\", \"reason\": \"fine\"}"},"refused_commands":[],"status":0,"turns":null,"usage":{"tokens_cached":0,"tokens_in":10,"tokens_out":0},"warning":null},"item":"LANDED-1","job":1000003}');
INSERT INTO "journal" VALUES(1,22,1799408380490,'approved','landed-1','{"event":"approved","item":"LANDED-1","reason":"fine"}');
INSERT INTO "journal" VALUES(1,23,1799408380497,'job_started','parked-1','{"adopted":false,"attempt":1,"event":"job_started","item":"PARKED-1","job":1000004,"key":"a22c2526978302de","pick":{"account":null,"fingerprint":null,"model":null,"provider":"working","subscription":false,"tier":"cheap","vendor":"anthropic"},"step":"build","title":"Write PARKED-1.txt"}');
INSERT INTO "journal" VALUES(1,24,1799408380525,'launched',NULL,'{"event":"launched","job":1000004,"launch":{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-PARKED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/006-PARKED-1-build","pid":26066,"start":"a920d6b45b6b9debadbb08dbbeb0bbe0a1083958","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}}');
INSERT INTO "journal" VALUES(1,25,1799408380526,'waiting',NULL,'{"event":"waiting","rule":"after"}');
INSERT INTO "journal" VALUES(1,26,1799408380550,'landed','landed-1','{"event":"landed","item":"LANDED-1","key":"e413f50e006b212a","landing":{"commit":"a6ddca81060a7b64fe25848cbdad91e508834284","sensitive":false,"ticked":true,"unchanged":false,"verdict":"approved","verify":"passed","wording":"1ede68613c234d51"},"tokens":110}');
INSERT INTO "journal" VALUES(1,27,1799408380581,'job_ended','parked-1','{"branch":"gb/wave-PARKED-1","charged":200,"event":"job_ended","exit":{"cost_usd":null,"outcome":{"answered":"done"},"refused_commands":[],"status":0,"turns":null,"usage":{"tokens_cached":0,"tokens_in":200,"tokens_out":0},"warning":null},"item":"PARKED-1","job":1000004}');
INSERT INTO "journal" VALUES(1,28,1799408380581,'notice',NULL,'{"event":"notice","text":"UNDECLARED gb/wave-PARKED-1: changed 1 file that no touchpoint covers: broken"}');
INSERT INTO "journal" VALUES(1,29,1799408380594,'verifying','parked-1','{"event":"verifying","item":"PARKED-1"}');
INSERT INTO "journal" VALUES(1,30,1799408380652,'failed','parked-1','{"attempt":1,"event":"failed","failure":{"evidence":"(exit status 1)","summary":"verify (`test ! -e broken`) failed"},"item":"PARKED-1"}');
INSERT INTO "journal" VALUES(1,31,1799408380659,'job_started','parked-1','{"adopted":false,"attempt":2,"event":"job_started","item":"PARKED-1","job":1000005,"key":"a22c2526978302de","pick":{"account":null,"fingerprint":null,"model":null,"provider":"working","subscription":false,"tier":"cheap","vendor":"anthropic"},"step":"build","title":"Write PARKED-1.txt"}');
INSERT INTO "journal" VALUES(1,32,1799408380687,'launched',NULL,'{"event":"launched","job":1000005,"launch":{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-PARKED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/008-PARKED-1-build","pid":26091,"start":"f1d21837d67b1dc9948aaedee310380992b5b397","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}}');
INSERT INTO "journal" VALUES(1,33,1799408380730,'job_ended','parked-1','{"branch":"gb/wave-PARKED-1","charged":200,"event":"job_ended","exit":{"cost_usd":null,"outcome":{"answered":"done"},"refused_commands":[],"status":0,"turns":null,"usage":{"tokens_cached":0,"tokens_in":200,"tokens_out":0},"warning":null},"item":"PARKED-1","job":1000005}');
INSERT INTO "journal" VALUES(1,34,1799408380738,'verifying','parked-1','{"event":"verifying","item":"PARKED-1"}');
INSERT INTO "journal" VALUES(1,35,1799408380801,'failed','parked-1','{"attempt":2,"event":"failed","failure":{"evidence":"(exit status 1)","summary":"verify (`test ! -e broken`) failed"},"item":"PARKED-1"}');
INSERT INTO "journal" VALUES(1,36,1799408380807,'job_started','parked-1','{"adopted":false,"attempt":3,"event":"job_started","item":"PARKED-1","job":1000006,"key":"a22c2526978302de","pick":{"account":null,"fingerprint":null,"model":null,"provider":"working","subscription":false,"tier":"cheap","vendor":"anthropic"},"step":"build","title":"Write PARKED-1.txt"}');
INSERT INTO "journal" VALUES(1,37,1799408380830,'launched',NULL,'{"event":"launched","job":1000006,"launch":{"adapter":"claude","agent":null,"base":["main","a920d6b45b6b9debadbb08dbbeb0bbe0a1083958"],"base_source":"head","branch":"gb/wave-PARKED-1","folder":"@WORKSPACE@/logs/20270108-113940.150/010-PARKED-1-build","pid":26110,"start":"e337af41e1e5f2e4f5adf6563f73693c751e697f","wall_clock":{"nanos":0,"secs":3600},"worktree":"@WORKSPACE@/slots/2/tree","writes_debug_log":false}}');
INSERT INTO "journal" VALUES(1,38,1799408380871,'job_ended','parked-1','{"branch":"gb/wave-PARKED-1","charged":200,"event":"job_ended","exit":{"cost_usd":null,"outcome":{"answered":"done"},"refused_commands":[],"status":0,"turns":null,"usage":{"tokens_cached":0,"tokens_in":200,"tokens_out":0},"warning":null},"item":"PARKED-1","job":1000006}');
INSERT INTO "journal" VALUES(1,39,1799408380878,'verifying','parked-1','{"event":"verifying","item":"PARKED-1"}');
INSERT INTO "journal" VALUES(1,40,1799408380940,'failed','parked-1','{"attempt":3,"event":"failed","failure":{"evidence":"(exit status 1)","summary":"verify (`test ! -e broken`) failed"},"item":"PARKED-1"}');
INSERT INTO "journal" VALUES(1,41,1799408380940,'parked','parked-1','{"event":"parked","item":"PARKED-1","key":"a22c2526978302de","tokens":600,"why":"3 attempts failed; in the last, verify (`test ! -e broken`) failed\n(exit status 1)"}');
INSERT INTO "journal" VALUES(1,42,1799408381022,'steered','queued-1','{"event":"steered","item":"QUEUED-1","what":"a person says: Use tabs, not spaces"}');
CREATE TABLE members (
    run BIGINT PRIMARY KEY,
    wave TEXT NOT NULL,
    -- Members of one round have one budget.
    round TEXT NOT NULL,
    machine TEXT NOT NULL,
    checkout TEXT NOT NULL,
    state TEXT NOT NULL,
    -- 0 once it is revoked.
    lease_until BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    -- Its place in the line for the wave's branch.
    ticket BIGINT,
    -- The commit that it last set out to move that branch from.
    pushing_from TEXT,
    spent BIGINT NOT NULL DEFAULT 0,
    running BIGINT NOT NULL DEFAULT 0,
    reserved BIGINT NOT NULL DEFAULT 0,
    items BIGINT NOT NULL DEFAULT 0,
    jobs BIGINT NOT NULL DEFAULT 0
);
INSERT INTO "members" VALUES(1,'remote/wave','night','recorder:repo','3ec2f9d470bb90da','running',1799408396875,1799408386875,NULL,'a920d6b45b6b9debadbb08dbbeb0bbe0a1083958',710,40000,0,1,1);
CREATE TABLE migrations (version BIGINT PRIMARY KEY);
INSERT INTO "migrations" VALUES(1);
INSERT INTO "migrations" VALUES(2);
CREATE TABLE outlooks (
    wave TEXT NOT NULL,
    page BIGINT NOT NULL,
    -- The page's ids in lower case, each between line breaks.
    ids TEXT NOT NULL,
    run BIGINT NOT NULL,
    at BIGINT NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (wave, page)
);
INSERT INTO "outlooks" VALUES('remote/wave',0,'',1,1799408381030,'{"base":"main","landed_on":"gbfleet/wave","merged_into":null,"workers":2,"budget":50000000,"reason":null,"detail":null,"is_paused":false,"is_over":false,"waiting_on":"after","rounds_left":2,"counts":{"needs_you":1,"working":1,"held":1,"done":1},"items":[{"id":"PARKED-1","key":"a22c2526978302de","title":"Write PARKED-1.txt","group":"needs_you","state":"parked","stage":null,"hold":{"rule":"parked","held_by":[],"because":"3 attempts failed; in the last, verify (`test ! -e broken`) failed\n(exit status 1)","frees":"gbfleet retry PARKED-1"},"attempts":3,"tokens":600,"branch":"gb/wave-PARKED-1","commit":null,"verify":"failed","verdict":null,"after":[]},{"id":"RUNNING-1","key":"2d7eb4f7ea5f05fd","title":"Write RUNNING-1.txt","group":"working","state":"held","stage":"an agent has it","hold":{"rule":"running","held_by":[],"because":"a wave has started it","frees":"its work ends"},"attempts":0,"tokens":null,"branch":null,"commit":null,"verify":null,"verdict":null,"after":[]},{"id":"QUEUED-1","key":"9000b367a6e9e8ac","title":"Write QUEUED-1.txt","group":"held","state":"held","stage":null,"hold":{"rule":"after","held_by":["RUNNING-1"],"because":"it comes after RUNNING-1","frees":"the landing of RUNNING-1"},"attempts":0,"tokens":null,"branch":null,"commit":null,"verify":null,"verdict":null,"after":["RUNNING-1"]},{"id":"LANDED-1","key":"e413f50e006b212a","title":"Write LANDED-1.txt","group":"done","state":"landed","stage":null,"hold":null,"attempts":1,"tokens":110,"branch":null,"commit":"a6ddca81060a7b64fe25848cbdad91e508834284","verify":"passed","verdict":"approved","after":[]}],"pull_requests":[],"providers":{}}');
INSERT INTO "outlooks" VALUES('remote/wave',1,'
landed-1

parked-1

running-1

queued-1
',1,1799408381030,'{"id":"LANDED-1","key":"e413f50e006b212a","title":"Write LANDED-1.txt","group":"done","state":"landed","stage":null,"hold":null,"attempts":1,"tokens":110,"branch":null,"commit":"a6ddca81060a7b64fe25848cbdad91e508834284","verify":"passed","verdict":"approved","after":[]}
{"id":"PARKED-1","key":"a22c2526978302de","title":"Write PARKED-1.txt","group":"needs_you","state":"parked","stage":null,"hold":{"rule":"parked","held_by":[],"because":"3 attempts failed; in the last, verify (`test ! -e broken`) failed\n(exit status 1)","frees":"gbfleet retry PARKED-1"},"attempts":3,"tokens":600,"branch":"gb/wave-PARKED-1","commit":null,"verify":"failed","verdict":null,"after":[]}
{"id":"RUNNING-1","key":"2d7eb4f7ea5f05fd","title":"Write RUNNING-1.txt","group":"working","state":"held","stage":"an agent has it","hold":{"rule":"running","held_by":[],"because":"a wave has started it","frees":"its work ends"},"attempts":0,"tokens":null,"branch":null,"commit":null,"verify":null,"verdict":null,"after":[]}
{"id":"QUEUED-1","key":"9000b367a6e9e8ac","title":"Write QUEUED-1.txt","group":"held","state":"held","stage":null,"hold":{"rule":"after","held_by":["RUNNING-1"],"because":"it comes after RUNNING-1","frees":"the landing of RUNNING-1"},"attempts":0,"tokens":null,"branch":null,"commit":null,"verify":null,"verdict":null,"after":["RUNNING-1"]}');
CREATE TABLE runs (
    id BIGINT PRIMARY KEY,
    wave TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    -- The supervisor's process id.
    pid BIGINT NOT NULL,
    -- Digests by which its secrets are found in logs and patches.
    prints TEXT NOT NULL
);
INSERT INTO "runs" VALUES(1,'remote/wave',1799408380197,25990,'{"salt":0,"by_start":{}}');
CREATE TABLE waves (
    wave TEXT PRIMARY KEY,
    -- Raised first by every change of claims or of the line, which puts those changes in one order.
    version BIGINT NOT NULL
);
INSERT INTO "waves" VALUES('remote/wave',13);
CREATE VIEW clock AS SELECT CAST(unixepoch('subsec') * 1000 AS BIGINT) AS now;
CREATE INDEX journal_by_item ON journal (item, run, place);
CREATE INDEX spend_by_run ON jobs (run, tokens, reported, cost);
CREATE INDEX jobs_by_item ON jobs (item, id);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE INDEX open_jobs ON jobs (id) WHERE ended_at IS NULL;
CREATE INDEX finished_items ON items (finished_at);
CREATE INDEX members_by_round ON members (wave, round);
CREATE INDEX members_by_state ON members (wave, state);
CREATE INDEX claims_by_version ON claims (wave, version);
COMMIT;
