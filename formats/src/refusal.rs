//! The errors of etcd's API. Clients match on both the code and the text, so neither may change.

/// The gRPC status codes that etcd's own errors use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrpcCode {
    Unknown = 2,
    InvalidArgument = 3,
    NotFound = 5,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    OutOfRange = 11,
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
}

macro_rules! refusals {
    ($($name:ident = $code:ident $text:literal,)*) => {
        /// A request that a healthy member refuses, as opposed to a fault of the member itself.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
        #[non_exhaustive]
        pub enum Refusal {
            $(#[error($text)] $name,)*
        }

        impl Refusal {
            /// The refusal that a member sends as `text`.
            pub fn from_text(text: &str) -> Option<Refusal> {
                match text {
                    $($text => Some(Refusal::$name),)*
                    _ => None,
                }
            }

            pub fn code(self) -> GrpcCode {
                match self {
                    $(Refusal::$name => GrpcCode::$code,)*
                }
            }
        }
    };
}

impl Refusal {
    /// Whether the call may succeed after a new login.
    pub fn blames_token(self) -> bool {
        matches!(self, Refusal::InvalidAuthToken | Refusal::AuthOldRevision | Refusal::UserEmpty)
    }
}

refusals! {
    EmptyKey = InvalidArgument "etcdserver: key is not provided",
    KeyNotFound = InvalidArgument "etcdserver: key not found",
    ValueProvided = InvalidArgument "etcdserver: value is provided",
    LeaseProvided = InvalidArgument "etcdserver: lease is provided",
    TooManyOps = InvalidArgument "etcdserver: too many operations in txn request",
    DuplicateKey = InvalidArgument "etcdserver: duplicate key given in txn request",
    InvalidClientApiVersion = InvalidArgument "etcdserver: invalid client api version",
    InvalidSortOption = InvalidArgument "etcdserver: invalid sort option",
    Compacted = OutOfRange "etcdserver: mvcc: required revision has been compacted",
    FutureRevision = OutOfRange "etcdserver: mvcc: required revision is a future revision",
    NoSpace = ResourceExhausted "etcdserver: mvcc: database space exceeded",
    RequestTooLarge = InvalidArgument "etcdserver: request is too large",
    // etcd declares this error and `NotEnoughStarted` with other codes, but sends them as `Unknown`.
    TooManyRequests = Unknown "etcdserver: too many requests",

    LeaseNotFound = NotFound "etcdserver: requested lease not found",
    LeaseExists = FailedPrecondition "etcdserver: lease already exists",
    LeaseTtlTooLarge = OutOfRange "etcdserver: too large lease TTL",

    MemberExists = FailedPrecondition "etcdserver: member ID already exist",
    PeerUrlExists = FailedPrecondition "etcdserver: Peer URLs already exists",
    MemberNotFound = NotFound "etcdserver: member not found",
    MemberNotLearner = FailedPrecondition "etcdserver: can only promote a learner member",
    TooManyLearners = FailedPrecondition "etcdserver: too many learner members in cluster",
    LearnerNotReady = FailedPrecondition "etcdserver: can only promote a learner member which is in sync with leader",
    NotEnoughStarted = Unknown "etcdserver: re-configuration failed due to not enough started members",
    BadMemberUrls = InvalidArgument "etcdserver: given member URLs are invalid",
    NotForLearner = FailedPrecondition "etcdserver: rpc not supported for learner",
    Unhealthy = Unavailable "etcdserver: unhealthy cluster",

    RootUserMissing = FailedPrecondition "etcdserver: root user does not exist",
    RootRoleMissing = FailedPrecondition "etcdserver: root user does not have root role",
    UserExists = FailedPrecondition "etcdserver: user name already exists",
    UserEmpty = InvalidArgument "etcdserver: user name is empty",
    UserNotFound = FailedPrecondition "etcdserver: user name not found",
    RoleExists = FailedPrecondition "etcdserver: role name already exists",
    RoleNotFound = FailedPrecondition "etcdserver: role name not found",
    RoleEmpty = InvalidArgument "etcdserver: role name is empty",
    AuthFailed = InvalidArgument "etcdserver: authentication failed, invalid user ID or password",
    NoPasswordUser = Unknown "auth: authentication failed, password was given for no password user",
    PermissionNotGiven = InvalidArgument "etcdserver: permission not given",
    PermissionDenied = PermissionDenied "etcdserver: permission denied",
    RoleNotGranted = FailedPrecondition "etcdserver: role is not granted to the user",
    PermissionNotGranted = FailedPrecondition "etcdserver: permission is not granted to the role",
    AuthNotEnabled = FailedPrecondition "etcdserver: authentication is not enabled",
    InvalidAuthToken = Unauthenticated "etcdserver: invalid auth token",
    InvalidAuthManagement = InvalidArgument "etcdserver: invalid auth management",
    AuthOldRevision = InvalidArgument "etcdserver: revision of auth store is old",

    NoLeader = Unavailable "etcdserver: no leader",
    NotLeader = FailedPrecondition "etcdserver: not leader",
    LeaderChanged = Unavailable "etcdserver: leader changed",
    BadLeaderTransferee = FailedPrecondition "etcdserver: bad leader transferee",
    Stopped = Unavailable "etcdserver: server stopped",
    Timeout = Unavailable "etcdserver: request timed out",
    TimeoutAfterElection = Unavailable "etcdserver: request timed out, possibly due to previous leader failure",
    TransferTimeout = Unknown "etcdserver: request timed out, leader transfer took too long",
    UnknownMethod = Unknown "etcdserver: unknown method",
    Corrupt = DataLoss "etcdserver: corrupt cluster",

    SessionExpired = Unknown "mutex: session is expired",
    NotElected = Unknown "election: not leader",
    NobodyElected = Unknown "election: no leader",
    LeaderKeyMissing = Unknown "\"leader\" field must be provided",

    WrongDowngradeVersionFormat = InvalidArgument "etcdserver: wrong downgrade target version format",
    InvalidDowngradeTarget = InvalidArgument "etcdserver: invalid downgrade target version",
    ClusterVersionUnavailable = FailedPrecondition "etcdserver: cluster version not found during downgrade",
    DowngradeInProgress = FailedPrecondition "etcdserver: cluster has a downgrade job in progress",
    NoDowngradeInProgress = FailedPrecondition "etcdserver: no inflight downgrade job",
}
