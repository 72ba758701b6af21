// The storage conformance functions that k8s.io/apiserver exports, against $SERVER.
//
// Three are left out. GetListWithErrorAggregation and WatchWithUnsafeDelete need an error type that is
// not exported, and OptionalWatchBookmarksWithCorrectResourceVersion is for the watch cache alone.
package storage

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	conformance "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/util/feature"
	gates "k8s.io/component-base/featuregate/testing"
)

type test = func(context.Context, *testing.T, *rig)

var tests = map[string]test{
	"CreateWithTTL":                              plain(conformance.RunTestCreateWithTTL),
	"CreateWithKeyExist":                         plain(conformance.RunTestCreateWithKeyExist),
	"Get":                                        plain(conformance.RunTestGet),
	"UnconditionalDelete":                        plain(conformance.RunTestUnconditionalDelete),
	"ConditionalDelete":                          plain(conformance.RunTestConditionalDelete),
	"DeleteWithSuggestion":                       plain(conformance.RunTestDeleteWithSuggestion),
	"DeleteWithSuggestionAndConflict":            plain(conformance.RunTestDeleteWithSuggestionAndConflict),
	"DeleteWithConflict":                         plain(conformance.RunTestDeleteWithConflict),
	"DeleteWithSuggestionOfDeletedObject":        plain(conformance.RunTestDeleteWithSuggestionOfDeletedObject),
	"ValidateDeletionWithSuggestion":             plain(conformance.RunTestValidateDeletionWithSuggestion),
	"ValidateDeletionWithOnlySuggestionValid":    plain(conformance.RunTestValidateDeletionWithOnlySuggestionValid),
	"PreconditionalDeleteWithSuggestion":         plain(conformance.RunTestPreconditionalDeleteWithSuggestion),
	"PreconditionalDeleteWithOnlySuggestionPass": plain(conformance.RunTestPreconditionalDeleteWithOnlySuggestionPass),
	"GetListRecursivePrefix":                     plain(conformance.RunTestGetListRecursivePrefix),
	"GuaranteedUpdateWithTTL":                    plain(conformance.RunTestGuaranteedUpdateWithTTL),
	"GuaranteedUpdateWithConflict":               plain(conformance.RunTestGuaranteedUpdateWithConflict),
	"GuaranteedUpdateWithSuggestionAndConflict":  plain(conformance.RunTestGuaranteedUpdateWithSuggestionAndConflict),
	"ListPaging":                                 plain(conformance.RunTestListPaging),
	"NamespaceScopedList":                        plain(conformance.RunTestNamespaceScopedList),
	"KeySchema":                                  plain(conformance.RunTestKeySchema),
	"Watch":                                      plain(conformance.RunTestWatch),
	"DeleteTriggerWatch":                         plain(conformance.RunTestDeleteTriggerWatch),
	"WatchFromNonZero":                           plain(conformance.RunTestWatchFromNonZero),
	"DelayedWatchDelivery":                       plain(conformance.RunTestDelayedWatchDelivery),
	"WatchContextCancel":                         plain(conformance.RunTestWatchContextCancel),
	"WatcherTimeout":                             plain(conformance.RunTestWatcherTimeout),
	"WatchDeleteEventObjectHaveLatestRV":         plain(conformance.RunTestWatchDeleteEventObjectHaveLatestRV),
	"WatchInitializationSignal":                  plain(conformance.RunTestWatchInitializationSignal),
	"ClusterScopedWatch":                         plain(conformance.RunTestClusterScopedWatch),
	"NamespaceScopedWatch":                       plain(conformance.RunTestNamespaceScopedWatch),
	"SendInitialEventsBackwardCompatibility":     plain(conformance.RunSendInitialEventsBackwardCompatibility),
	"WatchSemantics":                             plain(conformance.RunWatchSemantics),
	"WatchSemanticInitialEventsExtended":         plain(conformance.RunWatchSemanticInitialEventsExtended),
	"WatchListMatchSingle":                       plain(conformance.RunWatchListMatchSingle),

	"ListResourceVersionMatch":          transforming(conformance.RunTestListResourceVersionMatch),
	"GuaranteedUpdateChecksStoredData":  transforming(conformance.RunTestGuaranteedUpdateChecksStoredData),
	"TransformationFailure":             transforming(conformance.RunTestTransformationFailure),
	"WatchError":                        transforming(conformance.RunTestWatchError),
	"WatchErrorIsBlockingFurtherEvents": transforming(conformance.RunWatchErrorIsBlockingFurtherEvents),

	"Create": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestCreate(ctx, t, r, r.isStored)
	},
	"List": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestList(ctx, t, r, r.compact, false, r.lists)
	},
	"ConsistentList": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestConsistentList(ctx, t, r, r.write, false, true, false)
	},
	"GetListNonRecursive": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestGetListNonRecursive(ctx, t, r.write, r)
	},
	"ListContinuation": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestListContinuation(ctx, t, r, nil)
	},
	"ListPaginationRareObject": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestListPaginationRareObject(ctx, t, r, nil)
	},
	"ListContinuationWithFilter": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestListContinuationWithFilter(ctx, t, r, nil)
	},
	"ListInconsistentContinuation": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestListInconsistentContinuation(ctx, t, r, r.compact)
	},
	"GuaranteedUpdate": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestGuaranteedUpdate(ctx, t, r, r.isStored)
	},
	"CompactRevision": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestCompactRevision(ctx, t, r, r.write, r.compact)
	},
	"WatchFromZero": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestWatchFromZero(ctx, t, r, r.compact)
	},
	"ProgressNotify": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunOptionalTestProgressNotify(ctx, t, r, r.write)
	},
	"WatchDispatchBookmarkEvents": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestWatchDispatchBookmarkEvents(ctx, t, r, false)
	},
	"Stats": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestStats(ctx, t, r, r.codec, r.transformer, false)
	},
	"GetListWithoutErrorAggregation": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestGetListWithoutErrorAggregation(ctx, t, r, errors.New("unreadable"))
	},
	"StatsWithSizes": func(ctx context.Context, t *testing.T, r *rig) {
		check(t, r.EnableResourceSizeEstimation(r.keys))
		conformance.RunTestStats(ctx, t, r, r.codec, r.transformer, true)
	},
}

var unsafeDeletions = map[string]test{
	"DeleteWithConflictAndMissingExpectedTransformOrDecodeError": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError(ctx, t, r, r.transformer.failing.Store)
	},
	"DeleteExpectedTransformOrDecodeError": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestDeleteExpectedTransformOrDecodeError(ctx, t, r, r.transformer.failing.Store)
	},
	"DeleteWithSuggestionAndMissingExpectedTransformOrDecodeError": func(ctx context.Context, t *testing.T, r *rig) {
		conformance.RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError(ctx, t, r)
	},
}

func plain(run func(context.Context, *testing.T, storage.Interface)) test {
	return func(ctx context.Context, t *testing.T, r *rig) { run(ctx, t, r) }
}

func transforming(run func(context.Context, *testing.T, conformance.InterfaceWithPrefixTransformer)) test {
	return func(ctx context.Context, t *testing.T, r *rig) { run(ctx, t, r) }
}

func runAll(t *testing.T, all map[string]test) {
	for name, run := range all {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			t.Cleanup(cancel)
			run(ctx, t, newRig(t))
		})
	}
}

func TestConformance(t *testing.T) {
	for _, streams := range []bool{true, false} {
		t.Run(fmt.Sprint("RangeStream=", streams), func(t *testing.T) {
			gates.SetFeatureGateDuringTest(t, feature.DefaultFeatureGate, features.EtcdRangeStream, streams)
			runAll(t, tests)
		})
	}
}

func TestUnsafeDeletions(t *testing.T) {
	gates.SetFeatureGateDuringTest(t, feature.DefaultFeatureGate, features.AllowUnsafeMalformedObjectDeletion, true)
	runAll(t, unsafeDeletions)
}
