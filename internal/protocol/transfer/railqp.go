package transfer

import (
	"errors"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A railQP is either end's queue pair of a rail.
type railQP struct {
	verbs.QP
	// device is nil on a software back end, where the rail has a domain and proofs of its own.
	device *device
	proofs proofRegions
}

// newRailQP calls create with the settings for a rail on d.
func newRailQP(d *device, cfg verbs.QPConfig, create func(verbs.QPConfig) (verbs.QP, error)) (*railQP, error) {
	cfg.RecvDepth, cfg.MaxSegments = 1, 1
	if d != nil {
		cfg.Domain = d.domain.Domain
	}
	qp, err := create(cfg)
	switch {
	case err != nil:
		return nil, verbs.AtStage(verbs.StageQP, err)
	case d != nil:
		return &railQP{QP: qp, device: d, proofs: d.proofs}, nil
	}
	proofs, err := newProofRegions(qp.Domain())
	if err != nil {
		return nil, errors.Join(err, qp.Close())
	}
	return &railQP{QP: qp, proofs: proofs}, nil
}

// Close implements verbs.QP.
func (q *railQP) Close() error {
	err := q.QP.Close()
	if q.device == nil {
		q.proofs.close()
	}
	return err
}

// proofRegions are the two ends of the Read of the proof byte.
type proofRegions struct{ source, sink *verbs.Region }

func newProofRegions(d verbs.Domain) (p proofRegions, err error) {
	p.source, err = d.Alloc(1, verbs.RemoteRead)
	if err != nil {
		return proofRegions{}, err
	}
	// An iWARP adapter places the answer to a Read as it does a Write.
	p.sink, err = d.Alloc(1, verbs.RemoteWrite)
	if err != nil {
		return proofRegions{}, errors.Join(err, p.source.Close())
	}
	return p, nil
}

func (p proofRegions) close() { _, _ = p.source.Close(), p.sink.Close() } // they hold nothing
