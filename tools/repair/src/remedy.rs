//! The remedies that `check` and the report can advise. The interop suite `advice` must carry out each of
//! them, and does not compile without a scenario for a new one.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    Nothing,
    StartAgain,
    Heal,
    Replace,
    Repair,
    RepairWithLoss,
    RepairFromBackup,
    RepairBeforeUpgrade,
    CheckWholeDir,
    FindLog,
    UseOtherEtcd,
    Reclaim,
    MakeRoom,
    AskDoctor,
    DeleteOrphans,
    AddAgain,
    RemoveLeftover,
    Chown,
}

impl Remedy {
    /// A name for scripts.
    pub fn code(self) -> &'static str {
        self.describe().0
    }

    /// The advice as text. The words in braces are for the caller to fill in, and those in capitals for the
    /// operator.
    pub fn template(self) -> &'static str {
        self.describe().1
    }

    /// The code and the template.
    fn describe(self) -> (&'static str, &'static str) {
        match self {
            Remedy::Nothing => ("nothing", "nothing"),
            Remedy::StartAgain => ("start-again", "start retcd with the flags of that first start"),
            Remedy::Heal => ("heal", "start retcd on it as usual, which heals the db from another member"),
            Remedy::Replace => (
                "replace",
                "if other members have a quorum, replace this one: run `retcdctl member remove {id}`, move its \
                 `member` folder and its log aside, run `retcdctl member add NAME --peer-urls URL`, and start it \
                 with the variables that this prints",
            ),
            Remedy::Repair => ("repair", "retcdutl repair {input}{flags} --output-dir NEW"),
            Remedy::RepairWithLoss => (
                "repair-with-loss",
                "`retcdutl repair {input}{flags} --dry-run` says what a repair would lose; to go on, run \
                 `retcdutl repair {input}{flags} --accept-data-loss --output-dir NEW`. If there is a backup, add \
                 --backup FILE to both: it may lose less, and is needed if nothing of the db can be read",
            ),
            Remedy::RepairFromBackup => {
                ("repair-from-backup", "retcdutl repair {input}{flags} --backup FILE --output-dir NEW")
            }
            Remedy::RepairBeforeUpgrade => (
                "repair-before-upgrade",
                "nothing while it runs 3.5 or older; before an upgrade, run \
                 `retcdutl repair {input}{flags} --output-dir NEW`, or run retcd once",
            ),
            Remedy::CheckWholeDir => (
                "check-whole-dir",
                "if this file is a member's, run `retcdutl check DATA-DIR`; if it is a backup, take another with \
                 `retcdctl snapshot save FILE`",
            ),
            Remedy::FindLog => (
                "find-log",
                "mount the log's disk, or name its dir with --wal-dir; only if it is lost, and no other members \
                 have a quorum, run `retcdutl repair {input}{flags} --accept-data-loss --output-dir NEW`",
            ),
            Remedy::UseOtherEtcd => ("use-other-etcd", "start it with an etcd that knows this content"),
            Remedy::Reclaim => ("reclaim", "with the cluster running, run `retcdctl space reclaim`"),
            Remedy::MakeRoom => (
                "make-room",
                "dropping the history would gain next to nothing. Start every member with a higher \
                 --quota-backend-bytes, and run `retcdctl alarm disarm`. Or see what takes the room with \
                 `retcdutl du {input}`, delete keys, and then run `retcdctl space reclaim`",
            ),
            Remedy::AskDoctor => (
                "ask-doctor",
                "with the cluster running, run `retcdctl doctor`, which finds the member that differs, and do as it says",
            ),
            Remedy::DeleteOrphans => (
                "delete-orphans",
                "`retcdutl export {input}{wal-flag}` shows those keys, in base64, with a lease but no lease_ttl; \
                 with the cluster running, delete each with `retcdctl del KEY`",
            ),
            Remedy::AddAgain => (
                "add-again",
                "move its `member` folder and its log aside, run `retcdctl member add NAME --peer-urls URL`, and \
                 start it with the variables that this prints. To read its old data first, run \
                 `retcdutl clone {input} NEW{wal-flag}`",
            ),
            Remedy::RemoveLeftover => ("remove-leftover", "once the member is healthy, run `rm {file}`"),
            Remedy::Chown => ("chown", "chown -R {user} {file}"),
        }
    }
}
