//! The gRPC methods that a member serves.
//!
//! The build script lists them from the `.proto` files, so a method's path, service and streaming kind cannot
//! differ from its definition.

/// Which sides of a call send a stream of messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamingKind {
    Unary,
    ServerStream,
    BidiStream,
}

/// Defines [`GrpcMethod`] from lines such as `Range "etcdserverpb.KV" "Range" Unary,`.
macro_rules! grpc_methods {
    ($($variant:ident $service:literal $name:literal $kind:ident,)*) => {
        /// A method of one of etcd's services, or of gRPC's health service.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum GrpcMethod {
            $($variant,)*
        }

        impl GrpcMethod {
            /// Every method, each at the index `method as usize`.
            pub const ALL: &[GrpcMethod] = &[$(GrpcMethod::$variant,)*];

            /// Finds the method for an HTTP path such as `/etcdserverpb.KV/Range`.
            #[inline]
            pub fn from_path(path: &str) -> Option<GrpcMethod> {
                match path {
                    $(concat!("/", $service, "/", $name) => Some(GrpcMethod::$variant),)*
                    _ => None,
                }
            }

            /// The service's name with its package, such as `etcdserverpb.KV`.
            #[inline]
            pub fn service(self) -> &'static str {
                match self {
                    $(GrpcMethod::$variant => $service,)*
                }
            }

            /// The method's name within its service, such as `Range`.
            #[inline]
            pub fn name(self) -> &'static str {
                match self {
                    $(GrpcMethod::$variant => $name,)*
                }
            }

            #[inline]
            pub fn streaming_kind(self) -> StreamingKind {
                match self {
                    $(GrpcMethod::$variant => StreamingKind::$kind,)*
                }
            }
        }
    };
}
include!(concat!(env!("OUT_DIR"), "/grpc_methods.rs"));

impl GrpcMethod {
    #[inline]
    pub fn is_unary(self) -> bool {
        self.streaming_kind() == StreamingKind::Unary
    }

    /// Whether a call waits, with no time limit, until another client releases a lock or resigns.
    #[inline]
    pub fn waits_for_other_client(self) -> bool {
        matches!(self, GrpcMethod::Lock | GrpcMethod::Campaign)
    }
}
