//! Shows that each remedy of `retcdctl doctor` works. A scenario causes a fault, follows the advice that is
//! printed, and then expects the finding to be gone.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use retcd_interop::{Client, Stall};
use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Member, Port, project_root, wait_until};
use retcd_tools::ctl::DoctorRemedy;
use serde_json::Value;

use crate::check;
use crate::operator::*;
use retcd_interop::cluster::{Cluster, JEWEL, PRECIOUS, RETCD, SPOILT, put, server};

scenarios! {
    DoctorRemedy;
    members_that_are_down_or_out_of_reach: Start, StartOrRemove, NameEndpoint, NameMetrics;
    a_member_that_listens_elsewhere: Reconnect;
    a_lost_quorum: FoundOnSurvivor, AddVoter;
    a_lost_quorum_with_two_survivors: FoundOnBest;
    a_login: RunAsRoot;
    a_full_db: MakeRoom, Disarm, Reclaim, Defragment;
    a_member_that_differs: Replace, DisarmOnceEqual;
    two_members_that_differ: FindWrongMember;
    a_compaction_under_way: RunAgain;
    members_with_other_settings: AlignVersions, AlignGates;
    an_old_etcd: UpgradePatch, TurnOffCheckpoints;
    a_slow_member: Relieve;
    a_slow_disk: MoveToFasterDisk;
    a_lost_page: CheckFiles;
    a_member_that_is_healing: AwaitHealing;
    a_member_that_cannot_heal: UnblockHealing;
    a_member_that_has_healed: ReviewHealing;
    a_certificate_near_its_end: RenewCertificate;
}

const DOCTOR: &str = "retcdctl doctor";
const PATIENCE: Duration = Duration::from_secs(60);

/// A remedy that has been printed, and is yet to be seen to work.
struct Case {
    remedy: DoctorRemedy,
    topic: &'static str,
    printed: Printed,
}

/// Repeats the doctor command `line` until `accept` accepts its findings on `topic` by returning a value.
#[track_caller]
fn examine<T>(member: &Member, line: &str, topic: &str, accept: impl Fn(Vec<&Value>) -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let ran = shell(member, &format!("{line} -w json"));
        if ran.code != 2 {
            let report = ran.json();
            assert_eq!(ran.code == 1, report["verdict"] == "fail");
            let findings = report["findings"].as_array().unwrap().iter();
            if let Some(outcome) = accept(findings.filter(|finding| finding["topic"] == topic).collect()) {
                return outcome;
            }
        }
        assert!(start.elapsed() < PATIENCE, "{topic} is not as expected: {}", ran.said);
    }
}

impl Case {
    #[track_caller]
    fn of(member: &Member, topic: &'static str, remedy: DoctorRemedy) -> Case {
        Case::printed_by(member, DOCTOR, topic, remedy)
    }

    #[track_caller]
    fn printed_by(member: &Member, line: &str, topic: &'static str, remedy: DoctorRemedy) -> Case {
        let code = serde_json::to_value(remedy).unwrap();
        let text = examine(member, line, topic, |findings| {
            let finding = findings.into_iter().find(|finding| finding["remedy_code"] == code)?;
            Some(finding["remedy"].as_str().unwrap().to_owned())
        });
        Case { remedy, topic, printed: Printed(text) }
    }

    #[track_caller]
    fn is_cured(&self, member: &Member) {
        self.is_cured_for(member, DOCTOR);
    }

    #[track_caller]
    fn is_cured_for(&self, member: &Member, line: &str) {
        examine(member, line, self.topic, |findings| {
            let is_ok = !findings.is_empty() && findings.iter().all(|finding| finding["level"] == "ok");
            is_ok.then_some(())
        });
        CURED.with_borrow_mut(|cured| cured.push(format!("{:?}", self.remedy)));
    }
}

fn members_that_are_down_or_out_of_reach() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    cluster[2].kill();
    let cases = ["members", "quorum"].map(|topic| Case::of(&cluster[0], topic, DoctorRemedy::Start));
    assert!(cases[0].printed.0.starts_with("start m2;"));
    cases[0].printed.run(&cluster[2], "retcdutl check").says("Verdict: sound");
    let elsewhere = Port::reserve();
    cluster.start(2, RETCD, &[]);
    for case in &cases {
        case.is_cured(&cluster[0]);
    }

    cluster.swap(2, RETCD, &[&format!("--advertise-client-urls={}", elsewhere.url())]);
    let case = Case::of(&cluster[0], "members", DoctorRemedy::NameEndpoint);
    case.is_cured_for(&cluster[0], &format!("{DOCTOR} --endpoints {},{}", cluster.urls[0], cluster.urls[2]));

    cluster[2].stop();
    start_despite_alarms(
        &mut cluster[2],
        RETCD,
        &[&format!("--listen-client-http-urls={}", elsewhere.url())],
    );
    let case = Case::of(&cluster[0], "members", DoctorRemedy::NameMetrics);
    case.is_cured_for(&cluster[0], &case.printed.command(DOCTOR, &[("URL", &elsewhere.url())]));
    cluster.swap(2, RETCD, &[]);

    cluster.add(true);
    let case = Case::of(&cluster[0], "members", DoctorRemedy::StartOrRemove);
    case.printed.run(&cluster[0], "retcdctl member remove");
    case.is_cured(&cluster[0]);
}

/// The other members are the ones that notice the broken link, so they run each kind of server in turn.
fn a_member_that_listens_elsewhere() {
    for others in [RETCD, "3.5", "3.7"] {
        let mut cluster = Cluster::of(&[others, others, RETCD], &[]);
        let elsewhere = Port::reserve();
        let moved = format!("--listen-peer-urls={}", elsewhere.url());
        cluster.make_leader(0);
        cluster.swap(2, RETCD, &[&moved]);
        let case = Case::of(&cluster[0], "links", DoctorRemedy::Reconnect);
        shell(&cluster[2], DOCTOR)
            .exits(1)
            .says(&format!("m0, m1 cannot reach m2 at {}", cluster[2].peer_url()));
        if others == RETCD {
            cluster.swap(2, RETCD, &[]);
            case.is_cured(&cluster[0]);
            cluster.swap(2, RETCD, &[&moved]);
            Case::of(&cluster[0], "links", DoctorRemedy::Reconnect);
        }
        shell(&cluster[0], &case.printed.command("retcdctl member update", &[("URL", &elsewhere.url())]))
            .exits(0);
        case.is_cured(&cluster[0]);
    }
}

fn a_lost_quorum() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.ctl(0, "put k latest").unwrap();
    // Machines that vanish close no connection, so the survivor takes its links to be up for some seconds.
    cluster[1].pause();
    cluster[2].pause();
    shell(&cluster[0], DOCTOR).exits(1).says("it is lost: only 1 of 3");
    cluster[1].kill();
    cluster[2].kill();
    shell(&cluster[0], "retcdctl space reclaim --command-timeout 1s").exits(1).says("no voter has a leader");
    let guide = fs::read_to_string(project_root().join("docs/recovery.md")).unwrap();
    let first_command = guide.split_once("```sh\n").unwrap().1.lines().next().unwrap();
    let case = Case::printed_by(&cluster[0], first_command, "quorum", DoctorRemedy::FoundOnSurvivor);
    cluster[0].stop();
    case.printed.rewrite(&cluster[0], "retcdutl edit");
    cluster.start(0, RETCD, &[]);
    case.is_cured(&cluster[0]);
    shell(&cluster[0], "retcdctl get k").says("latest");

    Printed("retcdctl member add NAME --peer-urls URL".into()).add_afresh(&mut cluster, 1);
    let case = Case::of(&cluster[0], "quorum", DoctorRemedy::AddVoter);
    case.printed.add_afresh(&mut cluster, 2);
    case.is_cured(&cluster[0]);
}

/// Stops the survivors, and founds a cluster on the one that the remedy's rule picks.
fn found_on_best(case: &Case, cluster: &mut Cluster, survivors: &[usize]) -> usize {
    for &n in survivors {
        cluster[n].stop();
    }
    let standing = |&n: &usize| {
        let said = case.printed.run(&cluster[n], "retcdutl check").out;
        let figure =
            |name| said.split_once(name).unwrap().1.split(' ').next().unwrap().parse::<u64>().unwrap();
        (figure("last_term="), figure("last_index="))
    };
    let best = survivors.iter().copied().max_by_key(standing).unwrap();
    case.printed.rewrite(&cluster[best], "retcdutl edit");
    cluster.start(best, RETCD, &[]);
    best
}

fn a_lost_quorum_with_two_survivors() {
    let mut cluster = Cluster::of(&[RETCD; 4], &[]);
    cluster.make_leader(2);
    cluster[1].kill();
    cluster.ctl(0, "put k latest").unwrap();
    cluster[2].kill();
    cluster[3].kill();
    cluster[1].spawn(&server(RETCD), &[]);
    let case = Case::of(&cluster[0], "quorum", DoctorRemedy::FoundOnBest);
    shell(&cluster[1], DOCTOR).exits(2).says(&case.printed.0);
    let best = found_on_best(&case, &mut cluster, &[0, 1]);
    case.is_cured(&cluster[best]);
    shell(&cluster[best], "retcdctl get k").says("latest");
}

fn a_login() {
    let mut cluster = Cluster::of(&[RETCD; 2], &[]);
    cluster.enable_auth();
    let case =
        Case::printed_by(&cluster[0], "retcdctl doctor --user app:secret", "hashes", DoctorRemedy::RunAsRoot);
    shell(&cluster[0], "retcdctl doctor --user app:secret --require-hashes").exits(1);
    let as_root = format!("ETCDCTL_PASSWORD=secret {}", case.printed.command(DOCTOR, &[]));
    case.is_cured_for(&cluster[0], &as_root);

    // Nobody can log in without a quorum.
    cluster[1].kill();
    let case = Case::printed_by(&cluster[0], &as_root, "quorum", DoctorRemedy::FoundOnBest);
    found_on_best(&case, &mut cluster, &[0]);
    case.is_cured_for(&cluster[0], &as_root);
}

#[test]
fn a_refused_login_is_no_lost_quorum() {
    for version in [RETCD, "3.4", "3.5", "3.6", "3.7"] {
        let mut cluster = Cluster::of(&[version], &[]);
        cluster.enable_auth();
        for login in ["", "--user root:wrong", "--user nobody:secret", "--user app:secret"] {
            let ran = shell(&cluster[0], &format!("{DOCTOR} --require-hashes {login}"));
            assert!(ran.code != 0 && !ran.said.contains("--keep-members"), "{version}: {}", ran.said);
            ran.says("retcdctl doctor --user root");
        }
        shell(&cluster[0], &format!("{DOCTOR} --require-hashes --user root:secret")).exits(0);
    }
}

#[test]
fn a_refused_certificate_is_no_lost_quorum() {
    let mut member = Member::new();
    let authority = Credential::self_signed(&Spec::authority("ca"));
    authority.equip(&mut member);
    member.start(&server(RETCD), &[]);
    for flags in ["", "--cacert trusted-ca.pem"] {
        let ran = shell(&member, &format!("{DOCTOR} {flags}")).exits(2).says("--cert");
        assert!(!ran.said.contains("--keep-members"), "{}", ran.said);
    }
}

#[test]
fn unknown_links_fail_the_check_of_a_migration() {
    let mut cluster = Cluster::of(&["3.5", RETCD], &[]);
    let http = Port::reserve();
    cluster[0].stop();
    start_despite_alarms(&mut cluster[0], "3.5", &[&format!("--listen-client-http-urls={}", http.url())]);
    let check = "retcdctl doctor --require-hashes";
    let case = Case::of(&cluster[1], "links", DoctorRemedy::NameMetrics);
    shell(&cluster[1], check).exits(1).says("FAIL  links         those from m0 are unknown");
    let with_metrics = case.printed.command(DOCTOR, &[("URL", &http.url())]);
    case.is_cured_for(&cluster[1], &format!("{with_metrics} --require-hashes"));
}

#[test]
fn live_data_above_the_warning_does_not_contradict_the_way_out_of_an_alarm() {
    let cluster = with_small_quota(RETCD);
    // Each of these keys takes two pages, so they fill about 87% of the quota.
    fill(&cluster[0], 8_000, |number| format!("key{}", number.min(315)));
    let ran = shell(&cluster[0], DOCTOR).exits(1);
    assert!(!ran.said.contains("would not do"), "{}", ran.said);
    Case::of(&cluster[0], "space", DoctorRemedy::Reclaim);
    let case = Case::of(&cluster[0], "alarms", DoctorRemedy::Reclaim);
    case.printed.run(&cluster[0], "retcdctl space reclaim");
    case.is_cured(&cluster[0]);
    Case::of(&cluster[0], "space", DoctorRemedy::MakeRoom);
}

fn a_full_db() {
    for version in [RETCD, "3.5"] {
        let mut cluster = with_small_quota(version);
        fill_with_live_data(&cluster[0], 8_000, "live/");
        let cases = ["alarms", "space"].map(|topic| Case::of(&cluster[0], topic, DoctorRemedy::MakeRoom));
        cluster[0].stop();
        start_despite_alarms(&mut cluster[0], version, &[HIGHER_QUOTA_FLAG]);
        let member = &cluster[0];
        let disarm = Case::of(member, "alarms", DoctorRemedy::Disarm);
        assert_eq!(disarm.printed.command("retcdctl", &[]), cases[0].printed.command("retcdctl alarm", &[]));
        disarm.printed.run(member, "retcdctl alarm disarm");
        for case in cases.iter().chain([&disarm]) {
            case.is_cured(member);
        }

        fill_with_live_data(member, 8_000, "more/");
        let make_room = Case::of(member, "alarms", DoctorRemedy::MakeRoom);
        make_room.printed.run(member, "retcdctl snapshot save");
        make_room.printed.run(member, "retcdutl du").says("more/");
        shell(member, "retcdctl del --prefix more/").exits(0);
        let cases = ["alarms", "space"].map(|topic| Case::of(member, topic, DoctorRemedy::Reclaim));
        let reclaim = "retcdctl space reclaim";
        assert_eq!(cases[0].printed.command(reclaim, &[]), make_room.printed.command(reclaim, &[]));
        cases[0].printed.run(member, reclaim);
        for case in cases.iter().chain([&make_room]) {
            case.is_cured(member);
        }

        fill(member, 30_000, |_| "rewritten".into());
        let kept = cluster.client(0).revision() - 5;
        cluster.client(0).compact(kept);
        let cases = ["alarms", "space"].map(|topic| Case::of(member, topic, DoctorRemedy::Defragment));
        cases[0].printed.run(member, reclaim);
        for case in &cases {
            case.is_cured(member);
        }
        shell(member, &format!("retcdctl get rewritten --rev {kept} && retcdctl put k v")).exits(0);
    }
}

fn a_member_that_differs() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    spoil(&mut cluster, 2);
    raise_corrupt_alarm(&cluster, 2);
    let alarm = Case::of(&cluster[0], "alarms", DoctorRemedy::DisarmOnceEqual);
    let case = Case::of(&cluster[0], "hashes", DoctorRemedy::Replace);
    assert!(case.printed.0.starts_with("replace m2:"));
    case.printed.replace(&mut cluster, 2);
    case.is_cured(&cluster[0]);
    alarm.printed.run(&cluster[0], "retcdctl alarm disarm");
    alarm.is_cured(&cluster[0]);
    shell(&cluster[2], "retcdctl get k && retcdctl put k v").exits(0).says("precious");
}

fn two_members_that_differ() {
    let mut cluster = Cluster::of(&[RETCD; 2], &[]);
    spoil(&mut cluster, 1);
    let case = Case::of(&cluster[0], "hashes", DoctorRemedy::FindWrongMember);
    case.printed.run(&cluster[0], "retcdutl check");
    let dir = cluster[1].data_dir().to_str().unwrap();
    let damaged = shell(&cluster[1], &case.printed.command("retcdutl check", &[("DATA-DIR", dir)])).exits(1);
    Printed(damaged.out).replace(&mut cluster, 1);
    case.is_cured(&cluster[0]);
    shell(&cluster[1], "retcdctl get k").says("precious");
}

fn a_compaction_under_way() {
    /// Ends the compactions, also when the test fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let cluster = Cluster::of(&[RETCD], &[]);
    let is_over = AtomicBool::new(false);
    let case = std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            let client = cluster.client(0);
            while !is_over.load(Ordering::Relaxed) {
                let revision = client.answer(client.kv().put(put("k", "v"))).header.unwrap().revision;
                let compaction = retcd_formats::etcdserverpb::CompactionRequest { revision, physical: false };
                client.answer(client.kv().compact(compaction));
            }
        });
        Case::of(&cluster[0], "hashes", DoctorRemedy::RunAgain)
    });
    case.is_cured_for(&cluster[0], &case.printed.command(DOCTOR, &[]));
}

fn members_with_other_settings() {
    let mut cluster = Cluster::of(&[RETCD; 2], &["--etcd-version=3.6"]);
    let changed = ["--etcd-version=3.7", "--feature-gates=LeaseCheckpoint=true"];
    cluster.swap(1, RETCD, &changed);
    let versions = Case::of(&cluster[0], "versions", DoctorRemedy::AlignVersions);
    let gates = Case::of(&cluster[0], "gates", DoctorRemedy::AlignGates);
    cluster.swap(0, RETCD, &changed);
    versions.is_cured(&cluster[0]);
    gates.is_cured(&cluster[0]);
}

fn an_old_etcd() {
    let mut cluster = Cluster::of(&[RETCD, "3.5.16"], &[]);
    cluster.wait_for_version(0, "3.5", "3.5");
    let case = Case::of(&cluster[0], "versions", DoctorRemedy::UpgradePatch);
    cluster.swap(1, "3.5", &[]);
    case.is_cured(&cluster[0]);

    cluster.swap(0, RETCD, &["--feature-gates=LeaseCheckpoint=true"]);
    let case = Case::of(&cluster[0], "gates", DoctorRemedy::TurnOffCheckpoints);
    cluster.swap(0, RETCD, &[]);
    case.is_cured(&cluster[0]);
}

fn a_slow_member() {
    let cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    let stall = Stall::of(&cluster[2], 2 * PATIENCE);
    shell(&cluster[0], "retcdctl bench put --total 10100 --clients 500 --command-timeout 1m").exits(0);
    let quick = "retcdctl doctor --command-timeout 1s";
    let cases =
        ["lag", "members"].map(|topic| Case::printed_by(&cluster[0], quick, topic, DoctorRemedy::Relieve));
    drop(stall);
    for case in &cases {
        case.is_cured(&cluster[0]);
    }
}

fn a_slow_disk() {
    let mut cluster = Cluster::of(&[RETCD], &[]);
    cluster.write(0, 100);
    let stall = Stall::of(&cluster[0], Duration::from_millis(40));
    cluster.write(0, 5);
    let case = Case::of(&cluster[0], "disks", DoctorRemedy::MoveToFasterDisk);
    drop(stall);
    cluster[0].stop();
    let faster = tempfile::tempdir_in("/dev/shm").unwrap();
    let old = cluster[0].data_dir().display();
    let new = faster.path().join("data");
    shell(&cluster[0], &format!("mv {old} {}", new.display())).exits(0);
    cluster.start(0, RETCD, &[&format!("--data-dir={}", new.display())]);
    wait_until("enough syncs have been quick", || {
        cluster.write(0, 100);
        shell(&cluster[0], DOCTOR).out.contains("99% of the log's syncs take under").then_some(())
    });
    case.is_cured(&cluster[0]);
    cluster[0].kill();
}

fn a_lost_page() {
    let mut cluster = Cluster::of(&[RETCD], &["--scrub-interval=200ms"]);
    let client = Client::of(&cluster[0]);
    for number in 0..40 {
        client.answer(client.kv().put(put(&format!("key{number:02}"), &"v".repeat(500))));
    }
    shell(&cluster[0], "retcdctl defrag").exits(0);
    overwrite(&cluster[0].db(), places_of(&cluster[0].db(), "key10")[0] / 4096 * 4096, &[0; 16]);
    // The member gets no request until then, so that the scrub is the first to meet the damage.
    cluster[0].wait_for_log("the scrub found damage");
    let case = Case::of(&cluster[0], "disks", DoctorRemedy::CheckFiles);
    cluster[0].stop();
    let dir = cluster[0].data_dir().to_str().unwrap();
    shell(&cluster[0], &case.printed.command("retcdutl check", &[("DATA-DIR", dir)])).exits(1);
    check::advice_on(&cluster[0], "db-checksum", retcd_repair::Remedy::Repair)
        .rewrite(&cluster[0], "retcdutl repair");
    cluster.start(0, RETCD, &[]);
    cluster[0].wait_for_log("finished scrub");
    case.is_cured(&cluster[0]);
    shell(&cluster[0], "retcdctl get key10").says("vvv");
}

/// Deletes the dbs that a healed member keeps, as the last sentence of the remedy says.
fn delete_evidence(member: &Member) {
    shell(member, "rm -f data/member/snap/db.damaged-* data/member/snap/db.diverged-*").exits(0);
}

fn a_member_that_is_healing() {
    let cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    cluster.store_jewel();
    cluster.damage_jewel(2);
    // The fetched db cannot be synced, so the first attempt lasts for as long as the stall.
    let stall = Stall::of(&cluster[2], 2 * PATIENCE);
    cluster.meet_damage(2);
    let quick = "retcdctl doctor --command-timeout 1s";
    let case = Case::printed_by(&cluster[0], quick, "healing", DoctorRemedy::AwaitHealing);
    assert!(case.printed.0.starts_with("leave m2 running"));
    drop(stall);

    let again = case.printed.command(DOCTOR, &[]);
    Case::printed_by(&cluster[0], &again, "healing", DoctorRemedy::ReviewHealing);
    delete_evidence(&cluster[2]);
    case.is_cured_for(&cluster[0], &again);
    shell(&cluster[2], &format!("retcdctl get {JEWEL}")).says(PRECIOUS);
}

/// Restarts member 2 with its healing off, and has it fenced.
fn block_healing(cluster: &mut Cluster) -> Case {
    cluster.swap(2, RETCD, &["--self-heal=false"]);
    cluster.make_leader(0);
    cluster.damage_jewel(2);
    cluster.stall_apply(2, 0);
    Case::of(&cluster[0], "healing", DoctorRemedy::UnblockHealing)
}

fn a_member_that_cannot_heal() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.store_jewel();
    let case = block_healing(&mut cluster);
    shell(&cluster[2], DOCTOR).exits(1).says("m2 is fenced").says("It cannot heal: --self-heal is off");
    cluster.swap(2, RETCD, &[]);
    delete_evidence(&cluster[2]);
    case.is_cured(&cluster[0]);

    // This time the obstacle stays.
    let case = block_healing(&mut cluster);
    cluster[2].stop();
    let dir = cluster[2].data_dir().to_str().unwrap();
    let check = case.printed.command("retcdutl check", &[("DATA-DIR", dir)]);
    shell(&cluster[2], &check).exits(1).says("retcd will start, fenced");
    let replaced = change_members(&cluster[0], &case.printed.command("retcdctl member replace", &[]));
    move_aside(&cluster[2]);
    let listed = replaced.out.lines().find_map(|line| line.strip_prefix("ETCD_INITIAL_CLUSTER=")).unwrap();
    let initial_cluster = format!("--initial-cluster={}", listed.trim_matches('"'));
    cluster[2].spawn(&server(RETCD), &[&initial_cluster, "--initial-cluster-state=existing"]);
    let promote =
        replaced.said.lines().find_map(|line| line.split_once("To give it a vote, run: ")).unwrap().1;
    change_members(&cluster[0], promote);
    cluster[2].wait_ready();
    case.is_cured(&cluster[0]);
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

fn a_member_that_has_healed() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.store_jewel();
    cluster.flush(2);
    cluster[2].stop();
    cluster[2].alter_db(PRECIOUS, SPOILT);
    cluster[2].delete_checksums();
    cluster[2].spawn(&server(RETCD), &[]);
    cluster[2].wait_for_metric("retcd_heals_total", 1.0);
    let case = Case::of(&cluster[0], "healing", DoctorRemedy::ReviewHealing);

    shell(&cluster[0], "retcdctl snapshot save backup.db").exits(0);
    let backup = cluster[0].scratch().join("backup.db");
    let diff = case.printed.command("retcdutl diff", &[]);
    shell(&cluster[2], &format!("{diff} data/member/snap/db.diverged-* {}", backup.display()))
        .exits(1)
        .says(JEWEL);
    delete_evidence(&cluster[2]);
    case.is_cured(&cluster[0]);
}

fn a_certificate_near_its_end() {
    let mut member = Member::new();
    let authority = Credential::self_signed(&Spec::authority("ca"));
    let own = authority.equip(&mut member);
    let install = |member: &Member, credential: &Credential| {
        fs::copy(&credential.cert_file, member.scratch().join("cert.pem")).unwrap();
        fs::copy(&credential.key_file, member.scratch().join("key.pem")).unwrap();
    };
    install(&member, &authority.issue(&Spec { days: -1..10, ..Spec::leaf("brief") }));
    member.start(&server(RETCD), &[]);
    let doctor = "retcdctl doctor --cacert trusted-ca.pem --cert peer-cert.pem --key peer-key.pem";
    let case = Case::printed_by(&member, doctor, "certificates", DoctorRemedy::RenewCertificate);
    install(&member, &own);
    case.is_cured_for(&member, doctor);
}
