//! Every remedy that `doctor` can advise, and its wording. The interop suite `advice` must carry out each of
//! these, and does not compile without a scenario for a new one.

use retcd_client::pb::Member;
use serde::Serialize;

use crate::ctl::member_status::name_of;
use crate::template;

/// What the operator should do about a finding. In JSON the variant's name is a code for scripts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DoctorRemedy {
    FoundOnSurvivor,
    FoundOnBest,
    AddVoter,
    Start,
    StartOrRemove,
    NameEndpoint,
    NameMetrics,
    Reconnect,
    Relieve,
    Disarm,
    Defragment,
    Reclaim,
    MakeRoom,
    Replace,
    FindWrongMember,
    DisarmOnceEqual,
    RunAgain,
    RunAsRoot,
    AlignVersions,
    UpgradePatch,
    AlignGates,
    TurnOffCheckpoints,
    MoveToFasterDisk,
    CheckFiles,
    RenewCertificate,
    AwaitHealing,
    UnblockHealing,
    ReviewHealing,
}

impl DoctorRemedy {
    /// The advice in words. `member` is the member that the finding is about, and must be given for a remedy
    /// that names one.
    pub(super) fn text(self, member: Option<&Member>) -> String {
        template::fill(self.template(), |word| {
            let member = member.expect("this remedy is given with a member");
            match word {
                "name" => name_of(member),
                "id" => format!("{:x}", member.id),
                "peer-urls" => member.peer_ur_ls.join(",").escape_debug().to_string(),
                "add-arguments" => add_arguments(member),
                other => unreachable!("no remedy of `doctor` has the word {other}"),
            }
        })
    }

    /// The text, in which words in braces are filled in from a member. Words in capitals are for the operator
    /// to fill in.
    fn template(self) -> &'static str {
        match self {
            DoctorRemedy::FoundOnSurvivor => {
                "start or reconnect the voters that are down, which loses nothing. Only if they are gone for good: \
                 stop {name}, run `retcdutl edit DATA-DIR --keep-members {id} --output-dir NEW` and the commands \
                 that it prints, and start {name} again. That keeps every write that {name} has, so it loses less \
                 than a backup would. Then add new members"
            }
            DoctorRemedy::FoundOnBest => {
                "start or reconnect the voters that are down, which loses nothing. Only if most are gone for good: \
                 stop the members that are left, run `retcdutl check DATA-DIR` on each, and take the one with the \
                 highest last_term and then last_index. On it, run \
                 `retcdutl edit DATA-DIR --keep-members NAME --output-dir NEW` and the commands that this prints, \
                 and start it. That loses less than a backup would. Then add the others as new members"
            }
            DoctorRemedy::AddVoter => {
                "run `retcdctl member add NAME --peer-urls URL`, and start the new member with the variables that \
                 this prints"
            }
            DoctorRemedy::Start => {
                "start {name}; if it will not start, read its log, run `retcdutl check DATA-DIR` there, and do as \
                 that says"
            }
            DoctorRemedy::StartOrRemove => {
                "start it with the variables that `member add` printed; if it was added by mistake, run \
                 `retcdctl member remove {id}`"
            }
            DoctorRemedy::NameEndpoint => {
                "add an address at which this machine reaches {name} to --endpoints, or correct its \
                 --advertise-client-urls"
            }
            DoctorRemedy::NameMetrics => {
                "run `retcdctl doctor --metrics-endpoints URL`, with the members' --listen-metrics-urls or \
                 --listen-client-http-urls"
            }
            DoctorRemedy::Reconnect => {
                "{name} must listen at {peer-urls} (--listen-peer-urls), and the firewalls and peer certificates \
                 must let it and the others call each other. If it has moved, run \
                 `retcdctl member update {id} --peer-urls URL`"
            }
            DoctorRemedy::Relieve => {
                "if {name} does not catch up, end whatever holds up its disk, its CPU or its network"
            }
            DoctorRemedy::Disarm => "its cause is gone, so run `retcdctl alarm disarm`",
            DoctorRemedy::Defragment => {
                "run `retcdctl space reclaim --keep all`, which frees enough and drops no history"
            }
            DoctorRemedy::Reclaim => {
                "run `retcdctl space reclaim`, which drops the history if that makes room"
            }
            DoctorRemedy::MakeRoom => {
                "the db is full of live data, so dropping its history would not do. Restart the members one at a \
                 time with a higher --quota-backend-bytes, and run `retcdctl alarm disarm`. Or see what takes the \
                 room with `retcdctl snapshot save FILE` and `retcdutl du FILE`, delete keys or leases, and then run \
                 `retcdctl space reclaim`"
            }
            DoctorRemedy::Replace => {
                "replace {name}: run `retcdctl member remove {id}`, move its `member` folder and its log aside, run \
                 `retcdctl member add {add-arguments}`, and start it with the variables that this prints"
            }
            DoctorRemedy::FindWrongMember => {
                "no majority agrees, so run `retcdutl check DATA-DIR` on each member, and do as it says for the one \
                 that is damaged. If none is, compare their backups with `retcdutl diff`, and replace the wrong one"
            }
            DoctorRemedy::DisarmOnceEqual => {
                "do as the findings below say until the hashes agree, and then run `retcdctl alarm disarm`"
            }
            DoctorRemedy::RunAgain => {
                "run `retcdctl doctor --command-timeout 5m` when no compaction is under way"
            }
            DoctorRemedy::RunAsRoot => "run `retcdctl doctor --user root`, or with root's certificate",
            DoctorRemedy::AlignVersions => {
                "finish the upgrade or downgrade: restart the members that have not moved, one at a time, as the \
                 other version. For retcd that is --etcd-version"
            }
            DoctorRemedy::UpgradePatch => "restart {name} as the newest patch release of its version",
            DoctorRemedy::AlignGates => "restart the members one at a time with the same --feature-gates",
            DoctorRemedy::TurnOffCheckpoints => {
                "unless you know that {name} has --experimental-enable-lease-checkpoint, restart the others \
                 without LeaseCheckpoint"
            }
            DoctorRemedy::MoveToFasterDisk => {
                "stop {name}, move its data dir and its log to a faster disk that nothing else keeps busy, and \
                 start it there"
            }
            DoctorRemedy::CheckFiles => {
                "stop {name}, run `retcdutl check DATA-DIR` there, and do as that says"
            }
            DoctorRemedy::RenewCertificate => "replace its files; new connections use them without a restart",
            DoctorRemedy::AwaitHealing => {
                "leave {name} running, since it heals by itself, and run `retcdctl doctor` again in a while"
            }
            DoctorRemedy::UnblockHealing => {
                "remove that obstacle, and {name} heals by itself. If that cannot be done, stop it, and either run \
                 `retcdctl member replace {id}`, which needs a quorum of the others, or run \
                 `retcdutl check DATA-DIR` there, and do as that says"
            }
            DoctorRemedy::ReviewHealing => {
                "check the disk and the memory of {name}. In its member/snap folder, a db.diverged file may hold \
                 writes that no other member has, which `retcdutl diff` shows against a backup. Then delete the \
                 db.damaged and db.diverged files there"
            }
        }
    }
}

/// The arguments of `member add` for this member. Members choose their own names, and someone will paste
/// these into a shell, so each is quoted or replaced by a placeholder.
fn add_arguments(member: &Member) -> String {
    let quoted = |text: &str, placeholder: &str| {
        let is_plain = |c: char| !c.is_control() && c != '`';
        match shlex::try_quote(text) {
            Ok(word) if text.chars().all(is_plain) && !text.starts_with('-') => word.into_owned(),
            _ => placeholder.to_owned(),
        }
    };
    let name = quoted(&member.name, "NAME");
    let urls = quoted(&member.peer_ur_ls.join(","), "URL");
    format!("{name} --peer-urls {urls}{}", if member.is_learner { " --learner" } else { "" })
}

#[test]
fn a_members_name_stays_one_word_in_a_command() {
    let arguments = |name: &str| {
        add_arguments(&Member {
            name: name.into(),
            peer_ur_ls: vec!["http://a:1".into()],
            ..Member::default()
        })
    };
    assert_eq!(arguments("m0; reboot"), "'m0; reboot' --peer-urls http://a:1");
    assert_eq!(arguments("\x1b[2J"), "NAME --peer-urls http://a:1");
}
